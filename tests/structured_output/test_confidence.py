"""Each value's confidence, against the probabilities that transformers gives the same tokens."""

import json
import math

import pytest

from tests.support.builders.scripted import scripted_stack, thought_text
from tests.support.reference import reference_for
from tests.support.stack import busy_one, crash, fleet
from triptych import TriptychError, message
from triptych.client import Answer
from triptych_gateway.outputs.json_values import value_spans

HI = [message("user", "Hi")]
FIELDS = {
    "kind": {"enum": ["猫", "dog"]},
    "a/b": {"type": "string", "pattern": "^[a-c]{1,9}$"},
    "legs": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
}
SCHEMA = {
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
    "type": "object",
}


@pytest.mark.parametrize("seed", range(3))
async def test_it_is_the_models_own_probability_without_forced_punctuation(stack, seed):
    answer = await stack.client.generate(HI, json_schema=SCHEMA, seed=seed, field_confidence=True)
    reference = reference_for(stack.model)
    logprobs = reference.logits_along(answer.token_ids, reference.inputs(HI)).log_softmax(dim=1)
    own = [float(logprobs[at, each]) for at, each in enumerate(answer.token_ids)]  # one for a byte
    text, values = answer.text.encode(), json.loads(answer.text)

    def of(spelling, after):
        start = text.index(spelling.encode(), text.index(after) + len(after))
        return math.exp(sum(own[start : start + len(spelling.encode())]))

    free = values["a/b"] + '"' * (len(values["a/b"]) < 9)  # it could have gone on
    first, second = map(json.dumps, values["legs"])
    expected = {
        "/kind": of(values["kind"], b'"kind"'),
        "/a~1b": of(free, b'"a/b"'),
        "/legs/0": of(first, b"["),
        "/legs/1": of(second, f"[{first}".encode()),
    }
    assert answer.field_confidence == pytest.approx(expected, rel=0.01, abs=0)
    assert not any(token.HasField("logprob") or token.top_logprobs for token in answer.tokens)


async def test_whole_and_streamed_over_http(stack):
    output = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "response_format": output, "seed": 1}
    body |= {"field_confidence": True, "logprobs": True, "top_logprobs": 1}
    [whole] = (await stack.http.post("/v1/chat/completions", json=body)).json()["choices"]
    events = (await stack.http.post("/v1/chat/completions", json=body | {"stream": True})).text
    [last] = json.loads(events.split("data: ")[-2])["choices"]
    assert last["field_confidence"] == pytest.approx(whole["field_confidence"], rel=0.01, abs=0)
    assert len(whole["field_confidence"]) == 4
    assert {len(each["top_logprobs"]) for each in whole["logprobs"]["content"]} == {1}


async def test_through_a_failover(stack):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 60, "maxItems": 60}
    options = {"json_schema": schema, "seed": 1, "field_confidence": True}
    expected = await stack.client.generate(HI, **options)
    async with fleet(stack.model, [1, 1, 2]) as ours:
        stream = ours.client.stream(HI, **options)
        responses = [await anext(stream) for _ in range(10)]
        await crash(await busy_one(ours.decode))
        answer = Answer.join(responses + [each async for each in stream])
    assert answer.field_confidence == pytest.approx(expected.field_confidence, rel=0.01, abs=0)
    assert len(answer.field_confidence) == 60


async def test_after_reasoning_and_for_a_choice(tiny, tmp_path):
    async with scripted_stack(tiny, tmp_path, "json") as stack:
        stack.say(thought_text("json", '{"b": 2}').rstrip() + '{"a": [], "n": -1.5}')
        options = {"field_confidence": True, "separate_reasoning": True, "max_tokens": 99}
        answer = await stack.client.generate(HI, json_object=True, **options)
        assert answer.field_confidence == pytest.approx({"/a": 1, "/n": 1})
        stack.say("no")
        answer = await stack.client.generate(HI, choices=["no", "yes"], field_confidence=True)
        assert answer.field_confidence == pytest.approx({"": 1})


async def test_it_needs_a_format_and_a_whole_answer(stack):
    with pytest.raises(TriptychError, match="field_confidence needs structured output"):
        await stack.client.generate(HI, field_confidence=True)
    cut = await stack.client.generate(HI, json_schema=SCHEMA, field_confidence=True, max_tokens=20)
    assert (cut.finish_reason, cut.field_confidence) == ("length", {})


def test_where_the_values_lie():
    text = rb'{"a": {"~": "x\"]", "": [1e3, {}, [ ], null]}, "b":""}'
    assert {each.pointer: text[each.start : each.end] for each in value_spans(text)} == {
        "/a/~0": rb"x\"]",
        "/a//0": b"1e3",
        "/a//1": b"",
        "/a//2": b"",
        "/a//3": b"null",
        "/b": b"",
    }
