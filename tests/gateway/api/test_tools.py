"""Tool calls and reasoning through OpenAI's SDK and our own client, in each model's format."""

import json
import re
from collections import defaultdict

import jsonschema
import openai
import pytest

from tests.support.builders.scripted import call_text, scripted_stack, thought_text, with_context
from tests.support.pictures import data_url, photo
from triptych import TriptychError, message, tool
from triptych import v1 as pb
from triptych_cli.printing import print_answer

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
FORMATS = ["json", "xml", "gemma", "mistral", "none"]
TAGS = {"gemma": ("<|tool_call>", "<tool_call|>"), "mistral": ("[TOOL_CALLS]", "")}
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "run-it", "parameters": PARAMETERS}}]
PAINT = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module", params=FORMATS)
async def model(request, tiny, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("scripted"), request.param
    async with scripted_stack(with_context(tiny, folder), folder, name) as stack:
        stack.format, stack.call = name, call_text(name, "run-it", ARGUMENTS)
        stack.thought = thought_text(name, "Hm, 猫.")
        stack.tags = TAGS.get(name, ("<tool_call>", "</tool_call>"))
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
        for piece in choice.delta.tool_calls or []:
            if piece.id:
                calls.append(piece)
            else:
                calls[piece.index].function.arguments += piece.function.arguments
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
    assert len(cut.message.content) >= len(model.call) - max(1, len(model.tags[1]))

    broken = model.call.replace("}", "").replace("</function>", "")
    model.say(model.thought, "Look: ", broken, " Done.")
    choice = await ask(model, tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == (f"Look: {broken} Done.", "stop")


async def test_a_delimiter_that_is_spelt_out_is_text_if_the_model_has_a_token_for_it(model):
    start, end = model.tags
    model.say(model.thought, start[:3], start[3:], f"\n{AS_JSON}\n", end[:3], end[3:])
    assert bool(calls_of(await ask(model, tools=TOOLS))) == (model.format == "none")


async def test_reasoning_is_apart_by_default_and_else_keeps_its_delimiters(model):
    model.say(model.thought, "Yes.")
    apart = await ask(model)
    assert (reasoning_of(apart), apart.message.content) == ("Hm, 猫." * bool(model.thought), "Yes.")
    joined = await ask(model, extra_body={"separate_reasoning": False})
    assert (reasoning_of(joined), joined.message.content) == ("", f"{model.thought}Yes.")
    answer = await model.client.generate("Hi", separate_reasoning=False)
    assert answer.text == joined.message.content


@pytest.mark.parametrize("model", ["gemma", "mistral"], indirect=True)
async def test_reasoning_in_special_tokens_is_apart_wherever_it_comes(model):
    model.say(model.thought, "Yes, ", model.thought, "or no.")
    for options in ({"reasoning_effort": "none"}, {"tools": TOOLS}):
        choice = await ask(model, **options)
        assert (choice.message.content, reasoning_of(choice).count("猫")) == ("Yes, or no.", 2)


async def test_with_tool_choice_none_there_is_no_call(model):
    model.say(model.thought, model.call)
    assert not calls_of(await ask(model, tools=TOOLS, tool_choice="none"))


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "paint"}}]
)
async def test_a_forced_call_follows_its_schema_whatever_the_model_wants(model, choice):
    thought = model.thought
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
    model.say("Well.\n", call_text(model.format, "paint", {"colour": "green"}))
    answer = await ask(model, **options)
    [(_, arguments)] = calls_of(answer)
    jsonschema.validate(arguments, COLOUR)
    assert answer.message.content == "Well."


async def test_what_sampling_cannot_enforce_of_a_forced_call_is_checked(model):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    model.say(call_text(model.format, "f", {"a": [1, 1]}))
    with pytest.raises(TriptychError, match=r"call to f breaks .*uniqueItems"):
        await model.client.generate(
            "Hi",
            tools=[tool("f", parameters=schema)],
            tool_choice="required",
            chat_template_kwargs={"enable_thinking": False},
        )


async def test_a_schema_applies_only_after_the_reasoning(model):
    thought = model.thought
    model.say(thought, "No JSON from me.")
    for options in (
        {"separate_reasoning": True},
        {"tools": [tool("f")]},
        {"reasoning_effort": "low"},
        {},
    ):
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
                pb.Message(role=pb.ROLE_ASSISTANT, parts=halves, tool_calls=[call], reasoning=text),
                pb.Message(role=pb.ROLE_TOOL, tool_call_id="1", parts=halves),
            ],
            tools=[tool("f", text, {"properties": {key: {"type": "string", "description": text}}})],
        )
        token_ids = (await model.stub("gateway").Prepare(request)).prompt.token_ids
        assert text in model.tokenizer.decode(token_ids)
        return [each for each in token_ids if each in model.tokenizer.added_tokens_decoder]

    expected = await control_tokens("plain", "plain")
    for tag in ["</s>", *filter(None, model.tags), "</think>", "<channel|>"]:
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
    kept = await model.client.generate("Hi", skip_special_tokens=False, reasoning_effort="none")
    plain = await model.client.generate("Hi", reasoning_effort="none")
    assert (kept.text, plain.text) == ("a<pad>b", "ab")


async def test_markup_that_is_the_answer_is_kept(model):
    model.say(model.thought, "a<box>b")
    assert (await model.client.generate("Hi")).text == "a<box>b"


async def prompt_of(model, path="/tokenize", **body):
    counted = (await model.http.post(path, json=body)).json()
    return model.tokenizer.decode(counted["tokens"])


async def test_a_whole_loop_gives_the_model_back_what_it_said(model):
    look = call_text(model.format, "look", {"at": "sky"})
    model.say(model.thought, "Let me see.", look, look)
    tools = [{"type": "function", "function": {"name": "look"}}]
    said = (await ask(model, tools=tools)).message
    image = {"type": "image_url", "image_url": {"url": data_url(photo()), "detail": "low"}}
    messages = [*HI, said.model_dump(exclude_none=True)]
    for call, content in zip(said.tool_calls, ["BLUE", [image]], strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    prompt = await prompt_of(model, messages=messages, tools=tools)
    pieces = ["Hm, 猫."] * bool(model.thought) + ["Let me see.", look, look, "BLUE"]
    assert re.search(".*".join(map(re.escape, pieces)), prompt, re.DOTALL), prompt
    if model.format == "gemma":  # its turn is still open
        assert f"<channel|>Let me see.{look}{look}(look: BLUE)" in prompt
        assert not prompt.endswith("</s>")

    model.say(model.thought, "Blue.")
    for later in ([], [{"role": "user", "content": "Be brief."}]):
        body = {"messages": messages + later, "tools": tools, "reasoning_effort": "low"}
        answer = await model.sdk.chat.completions.create(model=model.model, **body)
        assert answer.choices[0].message.content == "Blue."
        counted = await model.http.post("/tokenize", json=body)
        assert counted.json()["count"] == answer.usage.prompt_tokens


@pytest.mark.parametrize("model", ["xml"], indirect=True)
async def test_the_template_gets_its_nearest_effort(model):
    nearest = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    for effort, level in nearest.items():
        assert f"effort {level}" in await prompt_of(model, messages=HI, reasoning_effort=effort)
    off = await prompt_of(model, messages=HI, reasoning_effort="none")
    assert "effort" not in off
    assert off.endswith("</think>\n\n")


async def test_thinking_is_turned_off_unasked_only_where_the_prompt_would_open_it(model):
    plain = await prompt_of(model, messages=HI)
    formatted = await prompt_of(model, messages=HI, response_format={"type": "json_object"})
    assert (formatted != plain) == (model.format == "xml")
    counted = await model.http.post("/v1/messages/count_tokens", json={"messages": HI})
    tokens = model.tokenizer.encode(formatted, add_special_tokens=False)
    assert counted.json()["input_tokens"] == len(tokens)


@pytest.mark.parametrize("model", FORMATS[:-1], indirect=True)
@pytest.mark.parametrize("budget", [0, 5])
async def test_a_budget_ends_the_reasoning_and_the_answer_follows(model, budget):
    whole = thought_text(model.format, "@" * 20)
    opening = whole.partition("@")[0].replace("<think>\n", "<think>")
    model.say(opening, "@" * budget, "@", "Yes.")  # the delimiter takes the place of the last @
    answer = await model.client.generate("Hi", thinking_token_budget=budget)
    assert (answer.reasoning, answer.text) == ("@" * budget, "Yes.")
    body = {"messages": HI, "thinking": {"type": "enabled", "budget_tokens": budget}}
    content = (await model.http.post("/v1/messages", json=body)).json()["content"]
    assert [each.get("thinking") or each["text"] for each in content] == [
        *filter(None, ["@" * budget, "Yes."])
    ]
    formatted = await model.client.generate("Hi", thinking_token_budget=budget, choices=["No."])
    assert (formatted.reasoning, formatted.text) == ("@" * budget, "No.")

    model.say(model.thought, "Yes. " * 20)
    within = await model.client.generate("Hi", thinking_token_budget=30)
    assert (within.reasoning, within.text) == ("Hm, 猫.", "Yes. " * 20)


FILE = {"code": 'print("猫")\n' * 16}
WRITE = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}


async def streamed_arguments(model, api, strict=False, **fields):
    """Each call's pieces, the arguments of those that are presented as whole, and the events."""
    function = {"name": "write", "parameters": WRITE, "strict": strict}
    body = {"stream": True, "temperature": 0} | fields
    body |= {
        "chat/completions": {"messages": HI, "tools": [{"function": function}]},
        "responses": {"input": HI, "tools": [function | {"type": "function"}]},
        "messages": {
            "messages": HI,
            "thinking": {"type": "adaptive"},
            "tools": [{"name": "write", "input_schema": WRITE, "strict": strict}],
        },
    }[api]
    lines = (await model.http.post(f"/v1/{api}", json=body)).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    pieces, whole = defaultdict(list), []
    for event in events:
        kind = event.get("type")
        if kind == "response.function_call_arguments.delta":
            pieces[event["output_index"]].append(event["delta"])
        elif kind == "response.function_call_arguments.done":
            whole.append(event["arguments"])
        elif kind == "content_block_delta" and "partial_json" in event["delta"]:
            pieces[event["index"]].append(event["delta"]["partial_json"])
        elif kind == "content_block_stop" and event["index"] in pieces:
            whole.append("".join(pieces[event["index"]]))
        for choice in event.get("choices", ()):
            for piece in choice["delta"].get("tool_calls", ()):
                pieces[piece["index"]].append(piece["function"]["arguments"])
            if choice["finish_reason"] == "tool_calls":
                whole += map("".join, pieces.values())
    return list(pieces.values()), whole, json.dumps(events)


APIS = ["chat/completions", "responses", "messages"]


@pytest.mark.parametrize(("api", "strict"), list(zip(APIS, [False, True, False], strict=True)))
async def test_long_arguments_stream_as_they_are_written(model, api, strict):
    call, count = call_text(model.format, "write", FILE), 1 if model.format == "none" else 2
    model.say(model.thought, ("" if model.format in TAGS else "\n").join([call] * count))
    pieces, whole, _ = await streamed_arguments(model, api, strict)
    assert [json.loads(each) for each in whole] == [FILE] * count
    assert ["".join(each) for each in pieces] == whole
    assert min(map(len, pieces)) > 2


@pytest.mark.parametrize(
    ("model", "api"), list(zip(FORMATS, APIS * 2, strict=False)), indirect=["model"]
)
async def test_a_streamed_call_that_is_cut_off_or_broken_is_never_whole(model, api):
    call = call_text(model.format, "write", FILE)
    model.say(model.thought, call)
    limit = {
        "max_output_tokens" if api == "responses" else "max_tokens": len(model.script.token_ids)
        - 2
        - 11 * (model.format == "none")
    }
    cut = await streamed_arguments(model, api, **limit)
    assert re.search('"(length|max_tokens|max_output_tokens)"', cut[2])
    model.say(model.thought, call[:-40])
    broken = await streamed_arguments(model, api)
    assert "call to write is not valid" in broken[2]
    for [pieces], whole, _ in (cut, broken):
        assert whole == []
        with pytest.raises(json.JSONDecodeError):
            json.loads("".join(pieces))


async def test_grpc_streams_the_pieces_and_then_the_whole_call_or_its_text(model):
    call, tools = call_text(model.format, "write", FILE), [tool("write", parameters=WRITE)]
    model.say(model.thought, call)
    responses = [each async for each in model.client.stream("Hi", tools=tools)]
    first, *rest = [piece for each in responses for piece in each.tool_call_deltas]
    [whole] = [made for each in responses for made in each.tool_calls]
    assert (first.id, first.name, len(rest) > 1) == (whole.id, "write", True)
    assert "".join(each.arguments for each in [first, *rest]) == whole.arguments
    model.say(model.thought, call[:-40])
    broken = await model.client.generate("Hi", tools=tools)
    assert (broken.text, broken.tool_calls) == (call[:-40], [])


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


def test_ask_prints_reasoning_apart_from_the_answer(capsys):
    pieces = [{"reasoning": "Hm"}, {"reasoning": "."}, {"text": "Yes"}, {"text": "."}]
    print_answer(pb.GenerateResponse(**each) for each in [*pieces, {"finish_reason": 1}])
    assert capsys.readouterr() == ("Yes.\n", "Hm.\n")
