"""`/v1/messages` through Anthropic's SDK, which validates every response and event."""

import json

import anthropic
import pydantic
import pytest

from tests.support.builders.scripted import call_text, scripted_stack
from tests.support.pictures import data_url, photo
from triptych import v1 as pb
from triptych.errors import Overloaded
from triptych.settings import Limits
from triptych_gateway.api.anthropic.errors import error_response
from triptych_gateway.api.anthropic.request import read_messages_request

SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}
PAINT = {"name": "paint", "description": "Paints.", "input_schema": SCHEMA}
FUNCTION = "<function=paint>\n<parameter=colour>\nred\n</parameter>\n</function>"
CALL = f"<tool_call>\n{FUNCTION}\n</tool_call>"
THOUGHT = "Hm, 猫.\n</think>\n\n"  # the template opens it
THINKING = {"type": "enabled", "budget_tokens": 1024}
HI = [{"role": "user", "content": "Hi"}]
URL = data_url(photo())
BASE64 = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}


@pytest.fixture(scope="module")
async def model(tiny, tmp_path_factory):
    async with scripted_stack(tiny, tmp_path_factory.mktemp("scripted"), "xml") as stack:
        url = stack.gateway.url
        strict = {"max_retries": 0, "_strict_response_validation": True}
        async with anthropic.AsyncAnthropic(base_url=url, api_key="none", **strict) as stack.sdk:
            yield stack
        await stack.assert_nothing_held()


async def ask(model, messages=HI, **options):
    """The whole message, after checking that its stream adds up to the same."""
    options = {"model": model.model, "messages": messages, "max_tokens": 200} | options
    options["extra_body"] = {"temperature": 0} | options.get("extra_body", {})
    whole = await model.sdk.messages.create(**options)
    async with model.sdk.messages.stream(**options) as stream:
        streamed = await stream.get_final_message()
    assert said(streamed) == said(whole)
    assert streamed.stop_reason == whole.stop_reason
    assert streamed.stop_sequence == whole.stop_sequence
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    return whole


def said(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def translated(*messages):
    _, request = read_messages_request(json.dumps({"messages": messages}).encode(), Limits())
    return request.messages


async def test_thinking_text_and_calls_are_blocks_in_order(model):
    model.say(f"{THOUGHT}On it.\n{CALL}\n{CALL}")
    message = await ask(model, tools=[PAINT], thinking=THINKING)
    painted = ("tool_use", {"colour": "red"})
    assert said(message) == [("thinking", "Hm, 猫."), ("text", "On it."), painted, painted]
    assert message.stop_reason == "tool_use"
    assert message.usage.output_tokens_details.thinking_tokens > 0


async def test_the_events_come_in_the_documented_order(model):
    model.say(f"a</think>b{CALL}")
    stream = await model.sdk.messages.create(
        model=model.model, messages=HI, max_tokens=99, tools=[PAINT], thinking=THINKING, stream=True
    )
    types = [e.delta.type if e.type == "content_block_delta" else e.type async for e in stream]
    expected = ["message_start"]
    for deltas in (["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]):
        expected += ["content_block_start", *deltas, "content_block_stop"]
    assert types == [*expected, "message_delta", "message_stop"]


async def test_thinking_is_off_unless_it_is_asked_for(model):
    model.say("Hello")
    message = await ask(model)
    assert (said(message), message.stop_reason) == ([("text", "Hello")], "end_turn")


@pytest.mark.parametrize(("effort", "kind"), [("none", "message"), ("low", "reasoning")])
async def test_the_responses_api_switches_thinking_by_its_effort(model, effort, kind):
    model.say("Hello")
    body = {"input": "Hi", "reasoning": {"effort": effort}}
    output = (await model.http.post("/v1/responses", json=body)).json()["output"]
    assert [item["type"] for item in output] == [kind]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_thinking_comes_back_in_the_next_request(model, display):
    model.say(f"{THOUGHT}Hello")
    message = await ask(model, thinking={"type": "adaptive", "display": display})
    assert message.content[0].thinking == ("" if display == "omitted" else "Hm, 猫.")
    [earlier] = translated({"role": "assistant", "content": message.to_dict()["content"]})
    assert earlier.reasoning == "Hm, 猫."


@pytest.mark.parametrize("source", [BASE64, {"type": "url", "url": URL}], ids=["base64", "url"])
async def test_a_loop_with_a_screenshot_has_the_prompt_of_the_same_chat(model, source):
    await model.clear_caches()
    model.say(CALL)
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    first = await ask(model, system=system, tools=[PAINT])
    [call] = first.content
    shown = [{"type": "image", "source": source}]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": shown}
    messages = [
        *HI,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "Well?"}]},
    ]

    model.say("It is red.")
    function = {"name": "paint", "description": "Paints.", "parameters": SCHEMA}
    calls = [{"id": call.id, "function": {"name": "paint", "arguments": json.dumps(call.input)}}]
    chat = {"tools": [{"type": "function", "function": function}], "enable_thinking": False}
    chat["messages"] = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "tool_calls": calls},
        {
            "role": "tool",
            "tool_call_id": call.id,
            "content": [{"type": "image_url", "image_url": URL}],
        },
        {"role": "user", "content": "Well?"},
    ]
    usage = (await model.http.post("/v1/chat/completions", json=chat)).json()["usage"]
    second = await ask(model, messages, system=system, tools=[PAINT])
    counted = await model.sdk.messages.count_tokens(
        model=model.model, messages=messages, system=system, tools=[PAINT]
    )
    assert said(second) == [("text", "It is red.")]
    assert counted.input_tokens == prompt_tokens(second) == usage["prompt_tokens"]
    assert (await model.http.post("/tokenize", json=chat)).json()["count"] == counted.input_tokens
    assert second.usage.cache_read_input_tokens > 0


def test_a_failed_call_is_marked_and_one_speakers_messages_are_one_turn():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No paint", "is_error": True}
    failed, user = translated({"role": "user", "content": [result]}, *HI, *HI)
    assert "".join(part.text for part in failed.parts) == "Error: No paint"
    assert "".join(part.text for part in user.parts) == "Hi\n\nHi"


def test_instructions_in_the_middle_of_a_conversation_are_given_as_the_users():
    rule = {"role": "system", "content": "Be brief."}
    system, user = translated(rule, *HI, rule)
    assert (system.role, user.role) == (pb.ROLE_SYSTEM, pb.ROLE_USER)
    assert "".join(part.text for part in user.parts) == "Hi\n\nBe brief."


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "paint"}])
async def test_tool_choice_forces_one_call(model, choice):
    call = '<tool_call>\n{"name": "paint", "arguments": {"colour": "red"}}\n</tool_call>'
    model.say(f"N{call.removeprefix('<tool_call>')}\n{call}")
    choice = choice | {"disable_parallel_tool_use": True}
    message = await ask(model, tools=[PAINT], tool_choice=choice)
    assert said(message) == [("tool_use", {"colour": "red"})]


async def test_no_call_is_reported_if_none_is_allowed_or_it_is_cut_off(model):
    model.say(CALL)
    forbidden = await ask(model, tools=[PAINT], tool_choice={"type": "none"})
    cut_off = await ask(model, tools=[PAINT], max_tokens=12)
    assert [block.type for block in forbidden.content + cut_off.content] == ["text", "text"]
    assert (forbidden.stop_reason, cut_off.stop_reason) == ("end_turn", "max_tokens")


async def test_a_stop_sequence_is_named(model):
    model.say("one, two, three")
    message = await ask(model, stop_sequences=["four", ", th"])
    assert said(message) == [("text", "one, two")]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ", th")


async def test_a_last_assistant_message_is_continued(model):
    model.say(" red")
    message = await ask(model, [*HI, {"role": "assistant", "content": "It is"}])
    assert said(message) == [("text", " red")]
    text = "user: Hi</s>assistant: It is"
    assert prompt_tokens(message) == len(model.tokenizer.encode(text))


async def test_the_sdk_parses_a_format(model):
    class Count(pydantic.BaseModel):
        cats: int

    model.say('{"cats": 2}')
    options = {"model": model.model, "messages": HI, "max_tokens": 20}
    message = await model.sdk.messages.parse(output_format=Count, **options)
    assert message.parsed_output == Count(cats=2)


async def test_a_failure_after_the_status_is_an_error_event(model):
    model.say("[1, 1]")
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    config = {"format": {"type": "json_schema", "schema": schema}}
    stream = await model.sdk.messages.create(
        model=model.model, messages=HI, max_tokens=20, output_config=config, stream=True
    )
    with pytest.raises(anthropic.APIStatusError, match="schema"):
        [event async for event in stream]


async def test_what_agents_send_for_nothing_is_taken(model):
    model.say(f"{THOUGHT}Hello")
    message = await model.sdk.beta.messages.create(
        model=model.model,
        messages=HI,
        max_tokens=50,
        betas=["context-management-2025-06-27"],
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "a"},
        output_config={"effort": "high"},
        thinking={"type": "adaptive"},
        tools=[PAINT | {"cache_control": {"type": "ephemeral"}, "eager_input_streaming": True}],
    )
    assert message.content[-1].text == "Hello"


def saying(*content, role="user"):
    return {"messages": [{"role": role, "content": list(content)}]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (saying({"type": "document", "source": {"type": "text"}}), "'text'"),
        (saying({"type": "image", "source": {"type": "file", "file_id": "a"}}), "'file'"),
        (saying({"type": "image", "source": {"type": "base64", "data": "AAAA"}}), "image"),
        (saying({"type": "tool_result", "tool_use_id": "a"}), "tool_call_id"),
        (saying({"type": "redacted_thinking"}, role="assistant"), "'redacted_thinking'"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305'"),
        ({"tools": [PAINT | {"defer_loading": True}]}, "`defer_loading`"),
        ({"tools": [PAINT], "tool_choice": {"type": "tool"}}, "needs a name"),
        ({"mcp_servers": [{}]}, "`mcp_servers`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`context_management`"),
        ({"stop": ["a"]}, "`stop`"),
        ({"messages": []}, "messages"),
    ],
)
async def test_refusals_name_their_cause(model, change, cause):
    body = json.dumps({"messages": HI, "max_tokens": 5, "stream": True} | change)
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        response = await model.http.post(path, content=body)
        error = anthropic.types.ErrorResponse.model_validate(response.json()).error
        assert (response.status_code, error.type) == (400, "invalid_request_error")
        assert cause in error.message


async def test_other_errors_have_anthropics_statuses_and_types(model):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await ask(model, extra_body={"model": "another"})
    busy = error_response(Overloaded("full"))
    assert (busy.status_code, busy.headers["retry-after"]) == (529, "2")
    assert json.loads(busy.body)["error"]["type"] == "overloaded_error"


async def test_the_sdks_tool_runner_goes_on_without_a_thread(model):
    cities = []

    @anthropic.beta_async_tool
    async def weather(city: str) -> str:
        """The weather."""
        cities.append(city)
        model.say("Cold.")
        return "snow"

    model.say(call_text("xml", "weather", {"city": "Oslo"}))
    messages = [{"role": "user", "content": "Hi"}]
    runner = model.sdk.beta.messages.tool_runner(
        model=model.model, max_tokens=200, tools=[weather], messages=messages
    )
    assert ((await runner.until_done()).content[0].text, cities) == ("Cold.", ["Oslo"])
