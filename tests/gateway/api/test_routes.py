"""What all the HTTP routes share, and the ones that tokenise."""

import asyncio
import re

import anthropic
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.support.builders.parts import CONTEXT_TOKENS
from tests.support.pictures import data_url, photo
from tests.support.stack import WORKERS, eventually, paused, running_stack
from triptych import message
from triptych import v1 as pb
from triptych.settings import GatewaySettings

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT = "/v1/messages/count_tokens"
PAGE = "https://app.test"
KEY = {"x-api-key": "front"}


def body_for(path, text="Hi", max_tokens=2):
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens}
    if path == "/detokenize":
        return {"tokens": [5]}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}


def preflight(stack, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    return stack.http.options(MESSAGES, headers={"origin": origin} | asked)


@pytest.fixture(scope="module")
async def guarded(shared_stack):
    """A second gateway for the same workers."""
    workers = {role: getattr(shared_stack, role) for role in WORKERS}
    options = {"api_key": "front", "allowed_origins": PAGE, "max_request_bytes": 10_000}
    async with running_stack(shared_stack.model, workers, **options) as stack:
        yield stack


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, COUNT, "/tokenize", "/detokenize"])
async def test_every_route_has_the_key_and_the_limit_on_bodies(guarded, path):
    async def post(headers, **more):
        return await guarded.http.post(path, json=body_for(path) | more, headers=headers)

    for headers in (KEY, {"authorization": "Bearer front", "x-api-key": "placeholder"}):
        assert (await post(headers)).status_code == 200
    refusals = [await post({}), await post({"x-api-key": "back"}), await post(KEY, a="a" * 10_000)]
    assert [each.status_code for each in refusals] == [401, 401, 413]
    if path.startswith(MESSAGES):
        types = [each.json()["error"]["type"] for each in refusals]
        assert types == ["authentication_error", "authentication_error", "request_too_large"]


async def test_anthropics_sdk_sends_the_key(guarded):
    async with anthropic.AsyncAnthropic(base_url=guarded.gateway.url, api_key="front") as sdk:
        answer = await sdk.messages.create(model=guarded.model, **body_for(MESSAGES))
    assert answer.usage.output_tokens == 2


async def test_only_an_allowed_origin_may_read_answers(guarded, stack):
    allowed = await preflight(guarded, PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    body = body_for(MESSAGES) | {"stream": True}
    for headers, status in [(KEY, 200), ({}, 401)]:
        response = await guarded.http.post(MESSAGES, json=body, headers=headers | {"origin": PAGE})
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == PAGE
    others = [
        await preflight(guarded, f"{PAGE}.other.test"),
        await guarded.http.post(MESSAGES, json=body, headers=KEY | {"origin": "https://b.test"}),
        await preflight(stack, PAGE),
    ]
    assert [each.headers.get("access-control-allow-origin") for each in others] == [None] * 3


@pytest.mark.parametrize("origin", ["app.test", "https://app.test/", '["*"]'])
def test_an_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(pydantic.ValidationError, match=r"neither \* nor"):
        GatewaySettings(allowed_origins=origin)


@pytest.mark.parametrize(
    ("characters", "max_tokens", "anthropics_words"),
    [
        (1500, 2, r"prompt is too long: 15\d\d tokens > 1023 maximum"),
        (100_000, 2, "prompt is too long: "),
        (500, 1000, r"input length and `max_tokens` exceed context limit: 5\d\d \+ 1000 > 1024"),
    ],
)
async def test_a_request_past_the_context_gets_the_words_that_agents_know(
    stack, characters, max_tokens, anthropics_words
):
    errors = {}
    for path in (CHAT, RESPONSES, MESSAGES):
        body = body_for(path, "x" * characters, max_tokens) | {"stream": True}
        response = await stack.http.post(path, json=body)
        assert response.status_code == 400
        errors[path] = response.json()["error"]
    assert re.match(anthropics_words, errors.pop(MESSAGES)["message"])
    for error in errors.values():
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith("This model's maximum context length is 1024 tokens")


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_stops_the_work(stack, path, stream):
    with paused(stack.prefill.device.thread):
        body = body_for(path) | {"stream": stream}
        asking = asyncio.create_task(stack.http.post(path, json=body))
        await eventually(lambda: stack.prefill.describe().load.active_requests)
        asking.cancel()
        await eventually(lambda: not stack.prefill.describe().load.active_requests)
    assert asking.cancelled()


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
async def test_answers_and_refused_bodies_are_counted(stack, path):
    async def counts():
        text = (await stack.http.get("/metrics")).text
        found = re.findall(r"^triptych_requests_total{(.*)} (.*)", text, re.MULTILINE)
        return [
            sum(float(count) for labels, count in found if f'"{code}"' in labels)
            for code in ("OK", "INVALID_ARGUMENT")
        ]

    before = await counts()
    await stack.http.post(path, json=body_for(path))
    await stack.http.post(path, content=b"{")
    assert await counts() == [count + 1 for count in before]


async def test_a_text_goes_to_the_tokenizers_own_tokens_and_back(stack):
    tokenizer = AutoTokenizer.from_pretrained(stack.model)
    text = f"Это 猫{tokenizer.eos_token}"
    token_ids = tokenizer.encode(text)
    response = await stack.http.post("/tokenize", json={"prompt": text, "return_token_strs": True})
    assert response.json() == {
        "count": len(token_ids),
        "max_model_len": CONTEXT_TOKENS,
        "tokens": token_ids,
        "token_strs": tokenizer.convert_ids_to_tokens(token_ids),
    }
    back = await stack.http.post("/detokenize", json={"tokens": token_ids})
    assert back.json() == {"prompt": text}
    over_grpc = await stack.stub("gateway").Tokenize(pb.TokenizeRequest(text=text))
    assert over_grpc == pb.TokenizeResponse(token_ids=token_ids, max_model_len=CONTEXT_TOKENS)
    assert (await stack.http.get("/v1/models")).json()["data"][0]["max_model_len"] == CONTEXT_TOKENS


async def test_messages_are_tokenised_as_the_model_would_read_them(stack):
    request = pb.PrepareRequest(messages=[message("user", "What?", [photo()])])
    prepared = await stack.stub("gateway").Prepare(request)
    parts = [{"type": "image_url", "image_url": data_url(photo())}, "What?"]
    response = await stack.http.post("/tokenize", json=body_for(CHAT, parts))
    assert response.json()["tokens"] == list(prepared.prompt.token_ids)


async def test_a_prompt_past_the_context_is_still_counted(stack):
    body = body_for(CHAT, "x" * 1500)
    assert (await stack.http.post("/tokenize", json=body)).json()["count"] > CONTEXT_TOKENS
    assert (await stack.http.post(COUNT, json=body)).json()["input_tokens"] > CONTEXT_TOKENS


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/tokenize", {}, 400, "either `prompt` or `messages`"),
        ("/tokenize", {"prompt": "a"} | body_for(CHAT), 400, "either `prompt` or `messages`"),
        ("/tokenize", {"prompt": "a" * 10_000}, 400, "at most 8192"),
        ("/tokenize", {"prompt": "a", "model": "another"}, 404, "not served"),
        ("/tokenize", body_for(CHAT) | {"chat_template": "a"}, 400, "`chat_template`"),
        ("/detokenize", {"tokens": [10**6]}, 400, "past the vocabulary"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens.0"),
    ],
)
async def test_refusals_to_tokenise_name_their_cause(stack, path, body, status, cause):
    response = await stack.http.post(path, json=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
