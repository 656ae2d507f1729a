"""SGLang with its own sampler, on separate prefill and decode workers."""

import asyncio
import json
import re

import pytest

from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import refused, running_stack
from tests.workers.backends.test_sglang import worker
from triptych import TriptychError, message
from triptych import v1 as pb

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

PLAIN = {"repetition_penalty": 1.0}  # the checkpoint has one, and SGLang's leaves the prompt out
GREEDY = {"temperature": 0, "max_tokens": 24} | PLAIN


@pytest.fixture(scope="module")
async def native(tiny, tmp_path_factory):
    model, folder = tiny("qwen2_5_vl"), tmp_path_factory.mktemp("native")
    with (
        worker("prefill", model, folder, "--sglang-sampler=native") as prefill,
        worker("decode", model, folder, "--sglang-sampler=native") as decode,
    ):
        running = {"prefill": prefill.wait_until_ready(), "decode": decode.wait_until_ready()}
        async with running_stack(model, running=running) as stack:
            yield stack
            await stack.assert_nothing_held()


@pytest.fixture(scope="module")
async def ours(tiny):
    async with running_stack(tiny("qwen2_5_vl")) as stack:
        yield stack


@pytest.mark.parametrize("images", [0, 2])
async def test_parity(native, images):
    pictures = [photo("chelsea", (200, 90)), photo("rocket", (70, 180))]
    messages = [message("user", "What is this?", pictures[:images])]
    answer = await native.client.generate(messages, **GREEDY)
    reference_for(native.model).assert_parity(answer, messages, 24, **PLAIN)


@pytest.mark.parametrize("alternatives", [0, 3])
async def test_logprobs_are_the_models_own(native, ours, alternatives):
    options = {"temperature": 0.5, "top_k": 1, "max_tokens": 12, "logprobs": alternatives} | PLAIN
    found, expected = [
        [
            (each.id, each.logprob)
            for token in (await stack.client.generate("Hi", **options)).tokens
            for each in (token.logprob, *token.top_logprobs)
        ]
        for stack in (native, ours)
    ]
    assert found == [(token_id, pytest.approx(value, abs=1e-3)) for token_id, value in expected]


async def test_biases_stops_and_min_tokens(native):
    options = GREEDY | {"logit_bias": {70: 100, 71: 50}, "stop_token_ids": [70]}
    assert (await native.client.generate("Hi", **options)).token_ids == [70]
    *before, last = (await native.client.generate("Hi", min_tokens=5, **options)).token_ids
    assert (before in ([71] * 5, [71] * 6), last) == (True, 70)
    greedy = await native.client.generate("Hi", **GREEDY)
    assert (await native.client.generate("Hi", top_p=0, max_tokens=24, **PLAIN)).text == greedy.text


async def test_formats(native):
    schema = {"type": "array", "items": {"enum": ["a", 7]}, "minItems": 4, "maxItems": 4}
    answer = await native.client.generate("A list?", json_schema=schema, max_tokens=60)
    assert (len(json.loads(answer.text)), answer.finish_reason) == (4, "stop")
    answer = await native.client.generate("A code?", regex=r"[A-C]{3}-[0-9]{2}", max_tokens=60)
    assert re.fullmatch(r"[A-C]{3}-[0-9]{2}", answer.text)
    answer = await native.client.generate("A code?", regex=r"[A-C]{30}", max_tokens=5)
    assert (answer.finish_reason, len(answer.token_ids)) == ("length", 5)


async def test_answers_stay_exact_beside_others_that_are_cancelled(native):
    async def leave_after(messages):
        stream = native.client.stream("Hi", max_tokens=500, ignore_eos=True)
        for _ in range(messages):
            await anext(stream)
        await stream.aclose()

    questions = [[message("user", f"Question {at}?")] for at in range(4)]
    asking = [native.client.generate(each, **GREEDY) for each in questions]
    results = await asyncio.gather(*asking, *map(leave_after, (1, 2, 5)))
    for answer, question in zip(results, questions, strict=False):
        reference_for(native.model).assert_parity(answer, question, 24, **PLAIN)
    await native.assert_nothing_held()


async def test_what_it_cannot_do_is_refused(native):
    with pytest.raises(TriptychError, match="at most 2 under --sglang-sampler native"):
        await native.client.generate("Hi", repetition_penalty=3)
    request = pb.PrepareRequest(
        messages=[message("user", "Hi")], sampling={"format": {"regex": "[A-C]{9}"}}
    )
    prepared = await native.stub("gateway").Prepare(request)
    begun = await native.client.generate("Hi", regex="[A-C]{9}", max_tokens=2)
    resumed = pb.PrefillRequest(
        prompt=prepared.prompt,
        sampling=prepared.sampling,
        generated_token_ids=begun.token_ids,
        rendezvous=native.prefill.describe().capabilities.rendezvous,
    )
    with refused("ABORTED", "cannot be resumed"):
        await native.stub("prefill").Prefill(resumed)
