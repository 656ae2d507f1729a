"""--chat-template, with templates that expect only one form of content."""

import pytest

from tests.support.pictures import photo
from tests.support.stack import running_stack
from triptych import TriptychError, message
from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.models.checkpoint import Checkpoint
from triptych_gateway.inputs.template import ChatTemplate

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
CONVERSATION = [
    pb.Message(role=pb.ROLE_DEVELOPER, parts=[{"text": "Be"}, {"text": "brief"}]),
    message("user", "<|image_pad|>?", [b"an image"]),
]


def each_message(body):
    return "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


@pytest.fixture
def template(tiny, tmp_path):
    def load(source, encoding="utf-8"):
        (tmp_path / "chat.jinja").write_text(source, encoding)
        return ChatTemplate(Checkpoint(tiny("qwen2_5_vl")), tmp_path / "chat.jinja")

    return load


@pytest.mark.parametrize(
    "body", ["{{ m.content }}", "{{ '' + m.content }}", "{{ m.content[0].text }}"]
)
@pytest.mark.parametrize(("ending", "encoding"), [("", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_template_that_wants_one_text_gets_all_of_it(tiny, template, body, ending, encoding):
    token_ids = template(each_message(body) + "." + ending, encoding).token_ids(CONVERSATION)
    family = Checkpoint(tiny("qwen2_5_vl")).family
    text = family.processor.tokenizer.decode(token_ids)
    assert text == f"[system]Be\nbrief[user]{IMAGE}\n<|image_pad|>?."
    assert token_ids.count(family.images.token_id) == 1


def test_a_role_that_the_template_would_drop_is_refused(template):
    dropping = template(each_message("{% if m.role != 'system' %}{{ m.content }}{% endif %}"))
    assert dropping.token_ids(CONVERSATION[1:])
    with pytest.raises(InvalidRequest, match="takes no system messages"):
        dropping.token_ids(CONVERSATION)


@pytest.mark.parametrize(
    ("source", "cause"), [("a\n{{ ) }}", "wrong at line 2"), ("Hello", "does not write out")]
)
def test_a_useless_template_is_refused_at_start(template, source, cause):
    with pytest.raises(StartupError, match=cause):
        template(source)


async def test_the_gateway_takes_a_template_and_names(stack, tmp_path):
    (file := tmp_path / "chat.jinja").write_text(each_message("{{ m.content }}"))
    workers = {role: getattr(stack, role) for role in ("encoder", "prefill", "decode")}
    options = {"chat_template": file, "served_model_name": ("acme/eyes", "default")}
    async with running_stack(stack.model, running=workers, **options) as named:
        answer = await named.client.generate("Hi", images=[photo(size=(56, 56))], max_tokens=1)
        assert answer.usage.prompt_tokens == len("[user]\nHi") + 2 + 4
        models = (await named.http.get("/v1/models")).json()["data"]
        assert [model["id"] for model in models] == ["acme/eyes", "default"]
        assert (await named.http.get("/v1/models/acme/eyes")).json() == models[0]
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        for name, status in [("default", 200), (stack.model, 404)]:
            response = await named.http.post("/v1/chat/completions", json=request | {"model": name})
            assert response.status_code == status
        with pytest.raises(TriptychError, match="messages is empty"):
            await named.client.generate([])


def test_a_system_message_that_the_template_would_drop_still_reaches_the_model(tiny, template):
    text = "{{ m.content | map(attribute='text') | join }}"
    body = "{% if loop.first or m.role != 'system' %}" + text + "{% endif %}"
    turns = [("system", "A"), ("developer", "B"), ("user", "C"), ("system", "D")]
    token_ids = template(each_message(body)).token_ids([message(*each) for each in turns])
    text = Checkpoint(tiny("qwen2_5_vl")).family.processor.tokenizer.decode(token_ids)
    assert text == "[system]A\n\nB[user]C[user]D"
