"""`/v1/responses` through OpenAI's SDK, which validates every response and event."""

import json

import openai
import pydantic
import pytest

from tests.support.builders.scripted import scripted_stack
from tests.support.pictures import data_url, photo
from triptych.settings import Limits
from triptych_gateway.api.openai.responses.recent_items import RecentItems
from triptych_gateway.api.openai.responses.request import read_responses_request

SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}
PAINT = {"type": "function", "name": "paint", "parameters": SCHEMA, "strict": False}
LOOK = {"type": "function", "name": "look", "parameters": None, "strict": False}
CALL = '<tool_call>\n{"name": "paint", "arguments": {"colour": "red"}}\n</tool_call>'
THOUGHT = "<think>\nHm, 猫.\n</think>\n\n"
IMAGE = {"type": "input_image", "image_url": data_url(photo()), "detail": "auto"}


@pytest.fixture(scope="module")
async def model(tiny, tmp_path_factory):
    async with scripted_stack(tiny, tmp_path_factory.mktemp("scripted"), "json") as stack:
        url = f"{stack.gateway.url}/v1"
        strict = {"max_retries": 0, "_strict_response_validation": True}
        async with openai.AsyncOpenAI(base_url=url, api_key="none", **strict) as stack.sdk:
            yield stack
        await stack.assert_nothing_held()


async def ask(model, **options):
    """The whole response, after checking that its stream adds up to the same."""
    options = {"model": model.model, "input": "Hi", "temperature": 0} | options
    whole = await model.sdk.responses.create(**options)
    async with model.sdk.responses.stream(**options) as stream:
        events = [event async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}"
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert said(done) == said(events[-1].response.output) == said(whole.output)
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == "".join(text for _, text in said(whole.output))
    return whole


def said(items):
    return [
        (item.name, item.arguments) if item.type == "function_call" else (item.type, text_of(item))
        for item in items
    ]


def text_of(item):
    [part] = item.content
    return part.text


async def test_reasoning_text_and_calls_are_items_in_order(model):
    model.say(f"{THOUGHT}On it.\n{CALL}\n{CALL}")
    response = await ask(model, tools=[PAINT], store=True, metadata={"team": "a"})
    painted = ("paint", '{"colour": "red"}')
    assert said(response.output) == [
        ("reasoning", "Hm, 猫."),
        ("message", "On it."),
        painted,
        painted,
    ]
    assert len({item.id for item in response.output}) == 4
    assert response.output[2].call_id != response.output[3].call_id
    assert (response.status, response.metadata) == ("completed", {"team": "a"})
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


async def test_the_events_come_in_the_documented_order(model):
    model.say(f"<think>a</think>b{CALL}")
    stream = await model.sdk.responses.create(input="Hi", tools=[PAINT], stream=True)
    part = ["content_part.added", "{}.delta", "{}.done", "content_part.done"]
    expected = ["created", "in_progress"]
    for steps, name in [
        (part, "reasoning_text"),
        (part, "output_text"),
        (part[1:3], "function_call_arguments"),
    ]:
        expected += ["output_item.added", *(s.format(name) for s in steps), "output_item.done"]
    types = [event.type.removeprefix("response.") async for event in stream]
    assert types == [*expected, "completed"]


async def test_a_loop_with_a_screenshot_has_the_prompt_of_the_same_chat(model):
    model.say(f"{THOUGHT}On it.{CALL}")
    opening = [{"role": "developer", "content": "Paint."}, {"role": "user", "content": "Hi"}]
    options = {"instructions": "Be brief.", "tools": [PAINT]}
    first = await ask(model, input=opening, **options)
    call = first.output[-1]
    output = [{"type": "input_text", "text": "Done"}, IMAGE]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}

    model.say("It is red.")
    function = {"name": "paint", "arguments": call.arguments}
    calls = [{"id": call.call_id, "type": "function", "function": function}]
    shown = [
        {"type": "text", "text": "Done"},
        {"type": "image_url", "image_url": IMAGE["image_url"]},
    ]
    chat = await model.sdk.chat.completions.create(
        model=model.model,
        tools=[{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}],
        messages=[
            {"role": "system", "content": "Be brief.\n\nPaint."},
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "content": "On it.",
                "tool_calls": calls,
                "reasoning": text_of(first.output[0]),
            },
            {"role": "tool", "tool_call_id": call.call_id, "content": shown},
        ],
    )
    second = await ask(model, input=[*opening, *first.output, result], **options)
    assert second.output_text == "It is red."
    assert second.usage.input_tokens == chat.usage.prompt_tokens
    # The cache is keyed by the tokens and the image, so this shows that they are the same too.
    assert second.usage.input_tokens_details.cached_tokens >= chat.usage.prompt_tokens - 16


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "look"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "look"}],
        },
    ],
)
async def test_tool_choice_overrules_the_model(model, choice):
    model.say(CALL)
    options = {"tools": [PAINT, LOOK], "parallel_tool_calls": False}
    [call] = (await ask(model, tool_choice=choice, **options)).output
    assert (call.name, json.loads(call.arguments)) == ("look", {})


async def test_a_function_in_a_namespace_is_called_by_both_names(model):
    model.say(CALL.replace("paint", "art.paint"))
    tools = [PAINT, {"type": "namespace", "name": "art", "description": "Art.", "tools": [PAINT]}]
    [call] = (await ask(model, tools=tools)).output
    assert (call.namespace, call.name) == ("art", "paint")
    _, request = read_responses_request(
        RecentItems(), json.dumps({"input": [call.to_dict()]}).encode(), Limits()
    )
    assert request.messages[0].tool_calls[0].name == "art.paint"


async def test_a_call_that_is_cut_off_is_an_incomplete_message(model):
    model.say(CALL)
    response = await ask(model, tools=[PAINT], max_output_tokens=12)
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [(item.type, item.status) for item in response.output] == [("message", "incomplete")]


async def test_the_sdk_parses_a_format(model):
    class Count(pydantic.BaseModel):
        cats: int

    model.say('{"cats": 2}')
    response = await model.sdk.responses.parse(model=model.model, input="Hi", text_format=Count)
    assert response.output_parsed == Count(cats=2)
    model.say("No JSON")
    response = await ask(model, text={"format": {"type": "json_object"}}, max_output_tokens=3)
    assert response.output_text.startswith("{")


async def test_a_failure_after_the_status_ends_the_stream_as_failed(model):
    model.say("[1, 1]")
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    options = {"input": "Hi", "stream": True}
    options["text"] = {"format": {"type": "json_schema", "name": "n", "schema": schema}}
    with pytest.raises(openai.APIError, match="schema"):
        [event async for event in await model.sdk.responses.create(**options)]
    lines = (await model.http.post("/v1/responses", json=options)).text.splitlines()
    error, failed = [json.loads(line[6:]) for line in lines if line.startswith("data: ")][-2:]
    openai.types.responses.ResponseErrorEvent.model_validate(error)
    response = openai.types.responses.ResponseFailedEvent.model_validate(failed).response
    assert (response.status, response.output[0].status) == ("failed", "incomplete")


def saying(*content):
    return {"input": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ({"conversation": "conv_1"}, "`conversation`"),
        ({"background": True}, "`background`"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "`encrypted_content`"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "call_id"),
        (saying({"type": "input_file", "file_id": "a"}), "`file_id`"),
        (saying({"type": "input_image", "file_id": "a"}), "`file_id`"),
        ({"tools": [{"type": "web_search"}]}, "'web_search'"),
        ({"tools": [PAINT], "tool_choice": {"type": "mcp"}}, "'mcp'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"max_tokens": 5}, "`max_tokens`"),
        ({"response_format": {"type": "json_object"}}, "`response_format`"),
        ({"max_output_token": 5}, "did you mean `max_output_tokens`"),
    ],
)
async def test_refusals_name_their_cause(model, change, cause):
    body = json.dumps({"input": "Hi", "stream": True} | change)
    response = await model.http.post("/v1/responses", content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


async def test_what_agents_send_for_nothing_is_taken(model):
    model.say("Hello")
    response = await ask(
        model,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="a",
        reasoning={"summary": "auto"},
        store=False,
        tool_choice="auto",
        tools=[],
        truncation="disabled",
        extra_body={"client_metadata": {"a": "b"}},
    )
    assert response.output_text == "Hello"


async def test_a_recent_item_may_be_sent_back_by_its_id(model):
    model.say(f"{THOUGHT}On it.\n{CALL}")
    first = await model.sdk.responses.create(input="Hi", tools=[PAINT])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Ok"}

    async def prompt_tokens(items):
        history = [{"role": "user", "content": "Hi"}, *items, result]
        return (await model.sdk.responses.create(input=history, tools=[PAINT])).usage.input_tokens

    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    whole = [item.model_dump(exclude_none=True) for item in first.output]
    assert await prompt_tokens(references) == await prompt_tokens(whole)
    with pytest.raises(openai.BadRequestError, match="twice"):
        await prompt_tokens(references * 2)
    unstored = await model.sdk.responses.create(input="Hi", store=False)
    with pytest.raises(openai.NotFoundError, match="Set `store` to false"):
        await prompt_tokens([{"id": unstored.output[0].id}])
