"""A step that raises because of one sequence fails that sequence alone."""

import asyncio

import pytest

from tests.support.reference import reference_for
from tests.support.stack import eventually, running_stack
from triptych import TriptychError, message
from triptych.memory.pool import Pool
from triptych.runner import executor
from triptych.runner.cpu.runner import NativeRunner
from triptych_gateway.request.recovery.retries import RetryBudget

CULPRIT_SEED = 13
QUESTIONS = [[message("user", f"Question {at}?")] for at in range(3)]
GREEDY = {"temperature": 0, "max_tokens": 8}
SCHEMA = {"type": "array", "items": {"enum": ["a", 7]}, "minItems": 6, "maxItems": 6}
SAMPLED = {"seed": 1, "frequency_penalty": 0.5, "json_schema": SCHEMA, "max_tokens": 40}


@pytest.fixture
def retries(monkeypatch):
    """The errors after which the gateway has tried a request again."""

    async def wait_or_raise(budget, error, *rest, original=RetryBudget.wait_or_raise):
        await original(budget, error, *rest)
        errors.append(error)

    errors = []
    monkeypatch.setattr(RetryBudget, "wait_or_raise", wait_or_raise)
    return errors


async def ask_in_one_batch(stack, role, requests):
    """Each request's answer or error. The `role` worker runs no step until it can run them all."""
    scheduler = getattr(stack, role).stages[-1]._engine.scheduler

    def choose_once_all_run(running, plan):
        if len(running) == len(requests):
            del scheduler._choose_chunks
            scheduler._choose_chunks(running, plan)

    scheduler._choose_chunks = choose_once_all_run
    asking = [stack.client.generate(messages, **options) for messages, options in requests]
    return await asyncio.gather(*asking, return_exceptions=True)


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("place", ["forward pass", "sampling"])
async def test_one_sequence_fails_alone(stack, monkeypatch, retries, role, place):
    """The error comes late: the KV has been written, and formats and penalties have advanced."""
    batch_sizes = []

    def raise_for_the_culprit(transcripts):
        for each in transcripts:
            if each.sampling.seed == CULPRIT_SEED and each.generated == (role == "decode") * 3:
                batch_sizes.append(len(transcripts))
                raise RuntimeError("index out of range")

    def pack(chunks, *rest, original=executor.pack):
        packed[:] = [chunk.sequence.transcript for chunk in chunks]
        return original(chunks, *rest)

    def forward(runner, batch, original=NativeRunner.__call__):
        logits = original(runner, batch)
        raise_for_the_culprit(packed if place == "forward pass" else [])
        return logits

    def draw(logits, transcripts, counts, original=executor.draw):
        tokens = original(logits, transcripts, counts)
        raise_for_the_culprit(transcripts if place == "sampling" else [])
        return tokens

    expected = await stack.client.generate("A list?", **SAMPLED)
    await stack.clear_caches()
    packed = []
    monkeypatch.setattr(executor, "pack", pack)
    monkeypatch.setattr(NativeRunner, "__call__", forward)
    monkeypatch.setattr(executor, "draw", draw)
    requests = [(each, GREEDY) for each in QUESTIONS]
    requests += [("A list?", SAMPLED), ("Break it", {"seed": CULPRIT_SEED, "min_tokens": 8})]
    *greedy, sampled, error = await ask_in_one_batch(stack, role, requests)

    assert (error.code, "index out of range" in str(error)) == ("INTERNAL", True)
    assert batch_sizes[0] > 1 == batch_sizes[-1]
    assert sampled.token_ids == expected.token_ids
    for answer, question in zip(greedy, QUESTIONS, strict=True):
        reference_for(stack.model).assert_parity(answer, question, 8)
    assert not retries


async def test_a_failed_chunk_is_never_cached(stack, monkeypatch):
    question = [message("user", "A question that fills a few blocks. " * 3)]
    with monkeypatch.context() as patch:
        patch.setattr(NativeRunner, "__call__", lambda *step: 1 / 0)
        with pytest.raises(TriptychError, match="step failed"):
            await stack.client.generate(question)
    answer = await stack.client.generate(question, **GREEDY)
    assert answer.usage.cached_tokens == 0
    reference_for(stack.model).assert_parity(answer, question, 8)


async def test_a_batch_in_which_all_fail_alone_is_tried_again(stack, monkeypatch, retries):
    def forward(runner, batch, original=NativeRunner.__call__):
        if batch.query_lengths == next(iter(failing_steps), None):
            del failing_steps[0]
            raise RuntimeError("out of memory")
        return original(runner, batch)

    failing_steps = [[1, 1], [1], [1]]  # the batch, and then each half
    monkeypatch.setattr(NativeRunner, "__call__", forward)
    questions = QUESTIONS[:2]
    answers = await ask_in_one_batch(stack, "decode", [(each, GREEDY) for each in questions])
    for answer, question in zip(answers, questions, strict=True):
        reference_for(stack.model).assert_parity(answer, question, 8)
    assert [error.code for error in retries] == ["UNAVAILABLE"] * 2


async def test_a_broken_device_ends_the_worker(stack, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("an illegal memory access was encountered")

    async with running_stack(
        stack.model, {"encoder": stack.encoder, "decode": stack.decode}
    ) as ours:
        monkeypatch.setattr(NativeRunner, "__call__", broken)
        monkeypatch.setattr(Pool, "synchronize", broken)
        asking = asyncio.create_task(ours.client.generate("Hi"))
        await eventually(ours.prefill.server.tasks.crashed.is_set)
        assert not asking.done()  # it is not blamed, and moves when the process ends
        asking.cancel()
