"""Structured output, on a random model that would never keep to a format by itself."""

import asyncio
import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.support.by_hand import ByHand
from tests.support.pictures import photo
from tests.support.stack import refused
from triptych import TriptychError, message
from triptych import v1 as pb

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
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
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
