"""Structured output, on a random model that would never keep to a format by itself."""

import asyncio
import gc
import json
import re
import weakref
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.by_hand import ByHand
from tests.support.pictures import photo
from tests.support.stack import eventually, refused, running_stack
from triptych import TriptychError, message
from triptych import v1 as pb
from triptych.structured_output import grammar

HELLO = [message("user", "Hello", [photo()])]
SCHEMA = {
    "type": "object",
    "properties": {
        "naïve": {"type": "string", "maxLength": 6},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "tags": {"type": "array", "items": {"enum": ["猫", None]}, "maxItems": 3},
    },
    "required": ["naïve", "legs", "tags"],
    "additionalProperties": False,
}
CHOICES = ["yes", "yes, 🌍", 'say "no"\n', "a|b"]


@pytest.mark.parametrize(
    ("options", "holds"),
    [
        ({"json_schema": SCHEMA}, lambda text: not jsonschema.validate(json.loads(text), SCHEMA)),
        ({"regex": r"[A-Z]{2}-[0-9]+é"}, re.compile(r"[A-Z]{2}-[0-9]+é").fullmatch),
        ({"choices": CHOICES}, CHOICES.__contains__),
        ({"choices": [f"label {at}" for at in range(5000)]}, lambda text: int(text[6:]) < 5000),
        ({"json_schema": {"const": {"<s>": "a</s>b"}}}, '{"<s>": "a</s>b"}'.__eq__),
        ({"json_schema": {"enum": ["<|image_pad|>"]}}, '"<|image_pad|>"'.__eq__),
        ({"regex": "a[<]/s>b"}, "a</s>b".__eq__),
        ({"choices": ["a</s>b", "a<pad>"]}, ["a</s>b", "a<pad>"].__contains__),
        ({"choices": ["a"], "min_tokens": 9}, "a".__eq__),
    ],
)
async def test_every_answer_keeps_to_its_format(stack, options, holds):
    first = await stack.client.generate(HELLO, n=6, seed=0, temperature=1.5, **options)
    for answer in [first, *first.others]:
        assert answer.finish_reason == "stop"
        assert holds(answer.text), answer.text


async def test_a_format_is_rebuilt_from_the_answer_so_far(stack):
    whole = await stack.client.generate(HELLO, json_schema=SCHEMA, temperature=0)
    output = pb.OutputFormat(json_schema=json.dumps(SCHEMA))
    async with ByHand(stack, HELLO, max_tokens=200, format=output) as walk:
        request = await walk.prefill_request()
        request.generated_token_ids.extend(whole.token_ids[:13])
        assert await walk.prefill_and_decode(request) == whole.token_ids
        request.generated_token_ids[0] += 1
        with refused("INVALID_ARGUMENT", "cannot be followed"):
            await stack.stub("prefill").Prefill(request)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": "[]"}, "schema"),
        ({"json_schema": {"type": "cat"}}, "cat"),
        ({"json_schema": {"type": "array", "contains": {"const": 1}}}, "contains"),
        ({"json_schema": {"enum": [1234567890123456789]}}, "1234567890123456789"),
        ({"json_schema": {"not": {"type": "string"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"$ref": "http://127.0.0.1:1/schema"}}, "format"),
        ({"json_schema": "[" * 101}, "--max-json-depth"),
        ({"regex": "("}, "format"),
        ({"regex": "a" * (2**20 + 1)}, "--max-format-bytes"),
        ({"choices": []}, "some choices"),
        ({"json_object": True, "ignore_eos": True}, "ignore_eos"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_format_is_refused_before_any_stage_works(stack, options, cause):
    tiles = stack.encoder.describe().load.tiles_encoded
    with pytest.raises(TriptychError, match=cause) as raised:
        await stack.client.generate(HELLO, **options)
    assert raised.value.code == "INVALID_ARGUMENT"
    assert stack.encoder.describe().load.tiles_encoded == tiles


async def test_a_format_leaves_its_neighbours_alone(stack):
    options = {"temperature": 0, "max_tokens": 30}
    alone = await stack.client.generate(HELLO, **options)
    beside, _ = await asyncio.gather(
        stack.client.generate(HELLO, **options),
        stack.client.generate(HELLO, json_schema=SCHEMA, **options),
    )
    assert beside.token_ids == alone.token_ids


async def test_each_clients_way_of_asking(stack, sdk):
    class Animal(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        tame: bool

    request = {"model": stack.model, "messages": [{"role": "user", "content": "Hi"}], "seed": 0}
    parsed = await sdk.chat.completions.parse(**request, response_format=Animal)
    assert isinstance(parsed.choices[0].message.parsed, Animal)

    async def text(**more):
        completion = await sdk.chat.completions.create(**request, extra_body=more)
        return completion.choices[0].message.content

    closers = {str(at): 8 for at in stack.decode.checkpoint.family.processor.tokenizer.encode('"}')}
    any_object = await text(response_format={"type": "json_object"}, logit_bias=closers)
    assert isinstance(json.loads(any_object), dict)
    for kind, value in [("json", {"const": 7}), ("regex", "7"), ("choice", ["7"])]:
        assert await text(structured_outputs={kind: value}) == "7"
        assert await text(**{f"guided_{kind}": value}) == "7"


async def test_http_keeps_every_digit_of_a_schema(stack):
    async def post(number):
        messages = json.dumps([{"role": "user", "content": "Hi"}])
        body = f'{{"messages": {messages}, "guided_json": {{"const": {number}}}}}'
        return await stack.http.post("/v1/chat/completions", content=body)

    for number in ["1234567890123456789", "0.1234567890123456789"]:
        response = await post(number)
        assert response.status_code == 400
        assert number in response.json()["error"]["message"]
    response = await post("0.30000000000000004")
    assert response.json()["choices"][0]["message"]["content"] == "0.30000000000000004"


async def test_an_answer_that_breaks_its_schema_is_an_error_and_is_not_retried(stack, sdk, caplog):
    caplog.set_level("INFO", "triptych_gateway.request.recovery.retries")
    twice = {"type": "array", "items": {"const": 7}, "minItems": 2, "maxItems": 2}
    schema = twice | {"uniqueItems": True}
    cause = r"`uniqueItems` at \$: it repeats an item"
    for options in [{}, {"stop_token_ids": list(stack.decode.checkpoint.eos_token_ids)}]:
        with pytest.raises(TriptychError, match=cause) as raised:
            await stack.client.generate("Hi", json_schema=schema, **options)
        assert raised.value.code == "INVALID_ARGUMENT"

    request = {"model": stack.model, "messages": [{"role": "user", "content": "Hi"}]}
    request["extra_body"] = {"guided_json": schema}
    with pytest.raises(openai.BadRequestError, match=cause):
        await sdk.chat.completions.create(**request)
    stream = await sdk.chat.completions.create(**request, stream=True)
    finish_reasons = set()
    with pytest.raises(openai.APIError, match=cause):  # noqa: PT012
        async for chunk in stream:
            finish_reasons.add(chunk.choices[0].finish_reason)
    assert finish_reasons == {None}
    assert "trying again" not in caplog.text

    cut = await stack.client.generate("Hi", json_schema=schema, max_tokens=5)
    assert (cut.text, cut.finish_reason) == ("[7, 7", "length")
    with pytest.raises(TriptychError, match="is not whole JSON") as raised:
        await stack.client.generate("Hi", json_schema=schema, stop=",")
    assert raised.value.code == "INVALID_ARGUMENT"


@pytest.fixture(scope="module")
async def small_budget_stack(tiny):
    async with running_stack(tiny("llava"), max_format_states=300) as stack:
        stack.built_at_start = [
            "vocabulary" in vars(worker.checkpoint) for worker in (stack.prefill, stack.decode)
        ]
        yield stack


async def test_workers_build_the_vocabulary_at_start(small_budget_stack):
    assert small_budget_stack.built_at_start == [True, True]


async def test_a_requests_answers_share_one_budget(small_budget_stack, monkeypatch):
    client = small_budget_stack.client
    no_digits = dict.fromkeys(range(15, 25), -100)
    options = {"regex": r"[a-z ]*[aeiou][a-z ]{24}[0-9]", "logit_bias": no_digits}
    options |= {"max_tokens": 40, "seed": 0}
    alone = await client.generate("Hi", **options)

    compiled = weakref.WeakSet()

    class Watched(grammar.CompiledGrammar):
        def __init__(self, matcher):
            super().__init__(matcher)
            compiled.add(self)

    monkeypatch.setattr(grammar, "CompiledGrammar", Watched)
    gc.disable()  # a lexer is far larger than the collector can see, so it must not wait for it
    try:
        greedy, beside = await asyncio.gather(
            client.generate("Hi", n=32, **options),
            client.generate("Hi", **options),
            return_exceptions=True,
        )
        assert greedy.code == "INVALID_ARGUMENT"
        assert "300 lexer states (--max-format-states)" in str(greedy)
        assert beside.text == alone.text
        await small_budget_stack.assert_nothing_held()
        await eventually(lambda: not compiled, 5)
    finally:
        gc.enable()
