"""Tool calls and reasoning through OpenAI's SDK and our own client, in each model's format."""

import json

import jsonschema
import openai
import pytest

from tests.support.builders.scripted import scripted_stack
from triptych import TriptychError, message, tool
from triptych import v1 as pb

CODE = "  x = 1\n"
PARAMETERS = {
    "type": "object",
    "properties": {
        "agent": {"type": "string"},
        "code": {"type": "string"},
        "at": {"$ref": "#/$defs/Point"},
        "times": {"type": "integer"},
    },
    "$defs": {"Point": {"type": "array"}},
}
ARGUMENTS = {"agent": "007", "code": CODE, "at": [1, 2], "times": 3}
AS_JSON = json.dumps({"name": "run-it", "arguments": ARGUMENTS})
CALL = {
    "json": f"<tool_call>\n{AS_JSON}\n</tool_call>",
    "none": f"<tool_call>\n{AS_JSON}\n</tool_call>",
    "xml": "<tool_call>\n<function=run-it>\n<parameter=agent>\n007\n</parameter>\n"
    f"<parameter=code>\n{CODE}\n</parameter>\n<parameter=at>\n[1, 2]\n</parameter>\n"
    "<parameter=times>\n3\n</parameter>\n</function>\n</tool_call>",
    "gemma": '<|tool_call>call:run-it{agent:<|"|>007<|"|>,code:<|"|>'
    + CODE
    + '<|"|>,at:[1,2],times:3}<tool_call|>',
}
THOUGHT = {
    "json": "<think>\nHm, 猫.\n</think>\n\n",
    "xml": "Hm, 猫.\n</think>\n\n",  # the template opens it
    "gemma": "<|channel>thought\nHm, 猫.\n<channel|>",
    "none": "",
}
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "run-it", "parameters": PARAMETERS}}]
PAINT = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module", params=list(CALL))
async def model(request, tiny, tmp_path_factory):
    async with scripted_stack(tiny, tmp_path_factory.mktemp("scripted"), request.param) as stack:
        stack.format, stack.call = request.param, CALL[request.param]
        stack.thought = THOUGHT[request.param]
        stack.tags = ("<|tool_call>", "<tool_call|>") if request.param == "gemma" else None
        stack.tags = stack.tags or ("<tool_call>", "</tool_call>")
        url = f"{stack.gateway.url}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as stack.sdk:
            yield stack
        await stack.assert_nothing_held()


async def ask(model, messages=HI, **options):
    """The whole answer, after checking that its stream adds up to the same."""
    options = {"model": model.model, "messages": messages, "temperature": 0} | options
    [whole] = (await model.sdk.chat.completions.create(**options)).choices
    text, reasoning, calls = "", "", []
    async for chunk in await model.sdk.chat.completions.create(stream=True, **options):
        [choice] = chunk.choices
        text += choice.delta.content or ""
        reasoning += getattr(choice.delta, "reasoning_content", "")
        calls += choice.delta.tool_calls or []
    assert (text, reasoning) == (whole.message.content or "", reasoning_of(whole))
    assert [call.index for call in calls] == list(range(len(calls)))
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == calls_of(whole)
    assert choice.finish_reason == whole.finish_reason
    return whole


def calls_of(choice):
    functions = [call.function for call in choice.message.tool_calls or []]
    return [(function.name, json.loads(function.arguments)) for function in functions]


def reasoning_of(choice):
    return getattr(choice.message, "reasoning", "")


async def test_reasoning_text_and_parallel_calls(model):
    model.say(model.thought, "Let me see.\n\n", model.call, "\n", model.call)
    choice = await ask(model, tools=TOOLS)
    assert calls_of(choice) == [("run-it", ARGUMENTS)] * 2
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert reasoning_of(choice) == ("Hm, 猫." if model.thought else "")

    single = await ask(model, tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(single), single.finish_reason) == ([("run-it", ARGUMENTS)], "tool_calls")


async def test_a_call_that_is_cut_off_or_broken_is_text(model):
    model.say(model.thought, model.call)
    tokens = len(model.tokenizer.encode(model.thought + model.call, add_special_tokens=False))
    cut = await ask(model, tools=TOOLS, max_tokens=tokens - 1)
    assert (calls_of(cut), cut.finish_reason) == ([], "length")
    assert model.call.startswith(cut.message.content)
    assert len(cut.message.content) >= len(model.call) - len(model.tags[1])

    broken = model.call.replace("}", "").replace("</parameter>\n</function>", "</function>")
    model.say(model.thought, "Look: ", broken, " Done.")
    choice = await ask(model, tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == (f"Look: {broken} Done.", "stop")


async def test_a_delimiter_that_is_spelt_out_is_text_if_the_model_has_a_token_for_it(model):
    start, end = model.tags
    model.say(model.thought, start[:3], start[3:], f"\n{AS_JSON}\n", end[:3], end[3:])
    assert bool(calls_of(await ask(model, tools=TOOLS))) == (model.format == "none")


async def test_with_no_tools_or_tool_choice_none_markup_stays_in_the_text(model):
    model.say(model.thought, "Yes.")
    plain = await ask(model)
    assert not reasoning_of(plain)
    assert ("猫" in plain.message.content) == bool(model.thought)
    apart = await ask(model, extra_body={"separate_reasoning": True})
    assert apart.message.content == "Yes."
    model.say(model.thought, model.call)
    assert not calls_of(await ask(model, tools=TOOLS, tool_choice="none"))


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "paint"}}]
)
async def test_a_forced_call_follows_its_schema_whatever_the_model_wants(model, choice):
    thought = model.thought if model.format in ("xml", "gemma") else ""
    model.say(thought, "I would rather not.")
    tools = [PAINT] if choice == "required" else [*TOOLS, PAINT]
    answer = await ask(model, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    [(name, arguments)] = calls_of(answer)
    jsonschema.validate(arguments, COLOUR)
    assert (name, answer.message.content) == ("paint", None)
    assert reasoning_of(answer) == ("Hm, 猫." if thought else "")


async def test_a_strict_call_follows_its_schema_once_the_model_begins_it(model):
    tools = [{"type": "function", "function": PAINT["function"] | {"strict": True}}]
    options = {"tools": tools, "parallel_tool_calls": False, "reasoning_effort": "none"}
    model.say("No call.")
    assert (await ask(model, **options)).message.content == "No call."
    model.say("Well.\n", model.tags[0], '\n{"name": "paint", "arguments": {"colour": "green"}}')
    answer = await ask(model, **options)
    [(_, arguments)] = calls_of(answer)
    jsonschema.validate(arguments, COLOUR)
    assert answer.message.content == "Well."


async def test_what_sampling_cannot_enforce_of_a_forced_call_is_checked(model):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    model.say(model.tags[0], '\n{"name": "f", "arguments": {"a": [1, 1]}}\n', model.tags[1])
    with pytest.raises(TriptychError, match=r"call to f breaks .*uniqueItems"):
        await model.client.generate(
            "Hi",
            tools=[tool("f", parameters=schema)],
            tool_choice="required",
            chat_template_kwargs={"enable_thinking": False},
        )


async def test_a_schema_applies_only_after_the_reasoning(model):
    thought = model.thought if model.format in ("xml", "gemma") else ""
    model.say(thought, "No JSON from me.")
    for options in ({"separate_reasoning": True}, {"tools": [tool("f")]}, {}):
        answer = await model.client.generate("Hi", json_schema=COLOUR, seed=0, **options)
        if not answer.tool_calls:
            jsonschema.validate(json.loads(answer.text), COLOUR)
        assert answer.reasoning == ("Hm, 猫." if thought and options else "")
        assert bool(answer.usage.reasoning_tokens) == bool(answer.reasoning)


async def test_tools_arguments_and_results_never_become_control_tokens(model):
    async def control_tokens(text, key):
        call = pb.ToolCall(id="1", name="f", arguments=json.dumps({key: text, "b": {key: [text]}}))
        halves = [pb.Part(text=text[:3]), pb.Part(text=text[3:])]
        request = pb.PrepareRequest(
            messages=[
                message("user", text),
                pb.Message(role=pb.ROLE_ASSISTANT, tool_calls=[call], reasoning=text),
                pb.Message(role=pb.ROLE_TOOL, tool_call_id="1", parts=halves),
            ],
            tools=[tool("f", text, {"properties": {key: {"type": "string", "description": text}}})],
        )
        token_ids = (await model.stub("gateway").Prepare(request)).prompt.token_ids
        assert text in model.tokenizer.decode(token_ids)
        return [each for each in token_ids if each in model.tokenizer.added_tokens_decoder]

    expected = await control_tokens("plain", "plain")
    for tag in ["</s>", *model.tags, "</think>", "<channel|>"]:
        assert await control_tokens(tag, key=tag) == expected
        assert await control_tokens(tag, key=tag[:-1]) == expected  # a template may add the ">"


@pytest.mark.parametrize("model", ["xml"], indirect=True)
async def test_an_answer_sent_back_with_its_reasoning_gives_the_templates_own_prompt(model):
    turns = [("user", "Hi"), ("assistant", "Hm.\n</think>\n\nYes."), ("user", "And?")]
    request = pb.PrepareRequest(messages=[message(*each) for each in turns])
    ours = (await model.stub("gateway").Prepare(request)).prompt.token_ids
    conversation = [{"role": role, "content": text} for role, text in turns]
    assert list(ours) == model.tokenizer.apply_chat_template(
        conversation, add_generation_prompt=True, return_dict=False
    )


async def test_template_options(model):
    async def prompt(*messages, **fields):
        request = pb.PrepareRequest(messages=[message("user", "Hi"), *messages], **fields)
        return model.tokenizer.decode(
            (await model.stub("gateway").Prepare(request)).prompt.token_ids
        )

    assert "assistant" not in await prompt(add_generation_prompt=False)
    begun = message("assistant", "The cat")
    assert (await prompt(begun, continue_final_message=True)).endswith("assistant: The cat")
    thinks_less = await prompt(chat_template_kwargs='{"enable_thinking": false}')
    assert (thinks_less != await prompt()) == (model.format in ("xml", "gemma"))
    model.say("a<pad>b")
    kept = await model.client.generate("Hi", skip_special_tokens=False)
    assert (kept.text, (await model.client.generate("Hi")).text) == ("a<pad>b", "ab")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"tools": [*TOOLS, *TOOLS]}, "two tools are named run-it"),
        ({"tools": [{"function": {"name": "a>b"}}]}, "tool name"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "object"),
        ({"tools": TOOLS, "tool_choice": PAINT}, "which is no tool"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"messages": [*HI, {"role": "tool", "tool_call_id": "1", "content": ""}]}, "tool_call_id"),
        ({"chat_template_kwargs": {"tokenize": False}}, "cannot set tokenize"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot go with"),
    ],
)
async def test_a_bad_request_names_its_cause(stack, body, cause):
    response = await stack.http.post("/v1/chat/completions", json={"messages": HI} | body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
