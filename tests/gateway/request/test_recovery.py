"""Workers that vanish or stall, in this process. The back ends' tests use real signals."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from numpy.testing import assert_allclose

from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import (
    WORKERS,
    busy_one,
    crash,
    eventually,
    fleet,
    paused,
    running_stack,
    serve,
)
from triptych import AsyncClient, TriptychError, message
from triptych.client import Answer
from triptych.rpc.calls import open_channel
from triptych.runner.cpu.runner import NativeRunner
from triptych.workers import watchdog
from triptych_gateway.fleet.replica import Replica

CAT = [message("user", "What is this?", [photo("chelsea")])]
LONG = {"max_tokens": 120, "min_tokens": 120}
SCHEMA = {"type": "array", "items": {"enum": ["猫", "a", 7]}, "minItems": 30, "maxItems": 30}


@pytest.mark.parametrize("role", ["encoder", "prefill"])
async def test_a_lost_encoder_or_prefill_is_retried_on_another(stack, role):
    expected = await stack.client.generate(CAT, temperature=0, max_tokens=8)
    async with fleet(stack.model, [1 + (each == role) for each in WORKERS]) as ours:
        workers = getattr(ours, role)
        with paused(workers[0].device.thread), paused(workers[1].device.thread):
            asking = asyncio.create_task(ours.client.generate(CAT, temperature=0, max_tokens=8))
            await crash(await busy_one(workers))
        assert (await asking).token_ids == expected.token_ids


@pytest.mark.parametrize(("role", "counts"), [("encoder", [2, 1]), ("prefill", [1, 2])])
async def test_an_embedding_outlives_a_worker(stack, role, counts):
    async with fleet(stack.model, counts, "e+p", runner="pooling") as ours:
        workers = getattr(ours, role)
        with paused(workers[0].device.thread), paused(workers[1].device.thread):
            asking = asyncio.create_task(ours.client.embeddings(CAT))
            await crash(await busy_one(workers))
        assert_allclose(await asking, [reference_for(stack.model).embedding(CAT)], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "logprobs": 1, **LONG},
        # None of these three answers has a near tie, which rounding could decide either way.
        {"seed": 11, "presence_penalty": 1, "frequency_penalty": 0.5, "n": 3, **LONG},
        {"seed": 6, "json_schema": SCHEMA},
    ],
    ids=lambda options: " ".join(options),
)
async def test_an_answer_outlives_two_decode_workers_unchanged(stack, options):
    expected = await stack.client.generate(CAT, **options)
    async with fleet(stack.model, [1, 1, 3]) as ours:
        responses, stream = [], ours.client.stream(CAT, **options)
        for _ in range(2):
            responses += [await anext(stream) for _ in range(10)]
            await crash(victim := await busy_one(ours.decode))
            ours.decode.remove(victim)
        answer = Answer.join(responses + [response async for response in stream])
    for ours, theirs in zip([answer, *answer.others], [expected, *expected.others], strict=True):
        assert (ours.token_ids, ours.text, ours.usage) == (
            theirs.token_ids,
            theirs.text,
            theirs.usage,
        )
        assert [token.index for token in ours.tokens] == list(range(len(ours.tokens)))
        assert all(token.HasField("logprob") == ("logprobs" in options) for token in ours.tokens)


async def test_an_error_that_outruns_the_news_waits_for_no_frozen_worker(stack, monkeypatch):
    async def describe(replica, original=Replica._describe):
        if replica.address == victim.server.address:
            await asyncio.Future()
        return await original(replica)

    def lose_late(replica, reason, original=Replica._lose):
        asyncio.get_running_loop().call_later(0.2, original, replica, reason)

    expected = await stack.client.generate(CAT, temperature=0, **LONG)
    async with fleet(stack.model, [1, 1, 2]) as ours:
        asking = asyncio.create_task(ours.client.generate(CAT, temperature=0, **LONG))
        victim = await busy_one(ours.decode)
        monkeypatch.setattr(Replica, "_describe", describe)
        monkeypatch.setattr(Replica, "_lose", lose_late)
        await crash(victim)
        assert (await asyncio.wait_for(asking, 20)).token_ids == expected.token_ids


async def test_a_lone_replica_is_awaited_and_rejoins_at_its_address(stack):
    expected = await stack.client.generate(CAT, temperature=0, **LONG)
    async with fleet(stack.model, [1, 1, 1]) as ours:
        asking = asyncio.create_task(ours.client.generate(CAT, temperature=0, **LONG))
        await crash(decode := await busy_one(ours.decode))
        latecomer = asyncio.create_task(ours.client.generate(CAT, temperature=0, **LONG))
        await asyncio.sleep(0.5)
        async with serve("decode", stack.model, port=decode.server.address.rpartition(":")[2]):
            assert (await asking).token_ids == (await latecomer).token_ids == expected.token_ids


async def test_the_wait_is_bounded(stack):
    async with fleet(stack.model, [1, 1, 1], recovery_seconds=1.5) as ours:
        asking = asyncio.create_task(ours.client.generate(CAT, **LONG))
        await crash(await busy_one(ours.decode))
        with pytest.raises(TriptychError, match="no decode worker is ready") as raised:
            await asyncio.wait_for(asking, 20)
    assert raised.value.code == "UNAVAILABLE"


async def test_an_answer_is_never_carried_on_by_other_weights(stack, tiny):
    retrained = tiny("qwen2_5_vl", 1)
    async with fleet(stack.model, [1, 1, 1], allowed_weights="*") as ours, AsyncExitStack() as held:
        asking = asyncio.create_task(ours.client.generate(CAT, **LONG))
        await busy_one(ours.decode)
        for role in reversed(WORKERS):
            await crash(old := getattr(ours, role)[0])
            port = old.server.address.rpartition(":")[2]
            await held.enter_async_context(serve(role, retrained, port=port))
        with pytest.raises(TriptychError, match="replaced during the answer"):
            await asking


async def test_a_request_that_kills_workers_is_given_up_and_then_turned_away(stack):
    async with fleet(stack.model, [1, 1, 3], max_retries=1) as ours:
        asking = asyncio.create_task(ours.client.generate(CAT, **LONG))
        for _ in range(2):
            await crash(victim := await busy_one(ours.decode))
            ours.decode.remove(victim)
        for poison in (asking, ours.client.generate(CAT, **LONG)):
            with pytest.raises(TriptychError, match="2 decode workers were lost") as raised:
                await poison
            assert raised.value.code == "ABORTED"
        assert ours.decode[0].describe().load.batches == 0
        assert (await ours.client.generate("Hi", max_tokens=4, min_tokens=4)).token_ids


async def test_a_stuck_engine_turns_health_off_but_a_busy_one_does_not(stack, monkeypatch):
    monkeypatch.setattr(watchdog, "POLL_SECONDS", 0.1)
    async with fleet(stack.model, [1, 1, 2]) as ours:
        asking = asyncio.create_task(ours.client.generate(CAT, seed=1, **LONG))
        decode = await busy_one(ours.decode)
        async with open_channel(decode.server.address) as channel:

            async def is_serving():
                check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
                return (await check).status == health_pb2.HealthCheckResponse.SERVING

            with paused(decode.device.thread, stuck=True):
                answer = await asking  # on the other one
                assert not await is_serving()
                problems = [each.problem for each in (await ours.client.status()).workers]
                assert "its model is stuck" in problems
            await eventually(lambda: not decode.describe().stall)
            assert await is_serving()

            stalls = set()

            def spin():
                while len(stalls) < 30:
                    pass

            decode.device.thread.submit(spin)
            for poll in range(30):
                await asyncio.sleep(0.05)
                stalls.add((poll, decode.describe().stall))
            assert not any(stall for _, stall in stalls)
    assert answer.token_ids == (await stack.client.generate(CAT, seed=1, **LONG)).token_ids


async def test_an_unused_worker_is_not_polled_and_its_drain_is_still_noticed(stack, monkeypatch):
    async def describe(replica, original=Replica._describe):
        polls.append(replica.address)
        return await original(replica)

    polls = []
    monkeypatch.setattr(Replica, "_describe", describe)
    monkeypatch.setattr("triptych_gateway.fleet.fleet.REFRESH_SECONDS", 0.02)
    async with running_stack(stack.model) as ours:
        await ours.client.generate(CAT, max_tokens=4)
        await asyncio.sleep(0.5)
        polls.clear()
        await asyncio.sleep(0.5)
        assert ours.decode.server.address not in polls

        await ours.decode.server.drain(is_busy=lambda: False)
        assert "it is draining" in await ours.until_unhealthy()


async def test_a_step_that_never_ends_ends_the_worker(stack, monkeypatch):
    monkeypatch.setattr(watchdog, "POLL_SECONDS", 0.1)
    async with serve("decode", stack.model, step_timeout_seconds=1) as decode:
        with paused(decode.device.thread):
            await eventually(decode.server.tasks.crashed.is_set)


async def test_a_step_that_fails_in_company_is_tried_again(stack, monkeypatch):
    failures = []

    def fragile(runner, batch, original=NativeRunner.__call__):
        if len(batch.query_lengths) > 1 and not failures:
            raise failures.append(batch) or RuntimeError("out of memory")
        return original(runner, batch)

    expected = await stack.client.generate(CAT, n=2, seed=1, **LONG)
    monkeypatch.setattr(NativeRunner, "__call__", fragile)
    answer = await stack.client.generate(CAT, n=2, seed=1, **LONG)
    assert (answer.text, answer.others[0].text) == (expected.text, expected.others[0].text)
    assert failures


async def test_when_the_gateway_dies_its_leases_end_at_once(stack):
    workers = {role: getattr(stack, role) for role in WORKERS}
    with paused(stack.prefill.device.thread):
        async with running_stack(stack.model, running=workers) as doomed:
            asking = asyncio.create_task(doomed.client.generate(CAT))
            await eventually(lambda: stack.encoder.leases)
            await doomed.gateway.server.tasks.cancel()  # so it can release nothing
            await eventually(lambda: not stack.encoder.leases)
        await asyncio.gather(asking, return_exceptions=True)


async def test_one_of_two_images_fails_in_the_encoder(stack):
    async with running_stack(stack.model, encoder={"max_image_pixels": 20_000}) as strict:
        with pytest.raises(TriptychError, match=r"encoder .* image 2: .*--max-image-pixels"):
            await strict.client.generate("Hi", images=[photo(), photo(size=(200, 200))])
        await strict.assert_nothing_held()


async def test_deadlines_swept_across_the_stages_strand_nothing(stack):
    expected = await stack.client.generate(CAT, temperature=0, max_tokens=4)
    timings, codes = expected.timings, set()
    whole = sum(seconds for _, seconds in timings.ListFields())
    for step in range(1, 60):
        async with AsyncClient(stack.gateway.server.address, timeout=whole * step / 50) as hasty:
            try:
                await hasty.generate(CAT, temperature=0, **LONG)
            except TriptychError as error:
                codes.add(error.code)
    assert codes == {"DEADLINE_EXCEEDED"}
    await stack.assert_nothing_held()
    assert (await stack.client.generate(CAT, temperature=0, max_tokens=4)).text == expected.text
