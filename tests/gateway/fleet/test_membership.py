"""Workers that join and leave, and workers of other sizes, hurt no request."""

import asyncio
import gc
from contextlib import asynccontextmanager

import psutil
import pytest

from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import WORKERS, crash, eventually, fleet, paused, serve
from triptych import AsyncClient, TriptychError, message
from triptych.errors import Unavailable
from triptych.protocol.names import stage_name
from triptych_gateway.fleet.discovery import Discovery
from triptych_gateway.fleet.lease_keeper import LeaseKeeper
from triptych_gateway.fleet.replica import Replica

CAT = [message("user", "What is this?", [photo("chelsea")])]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture
def unlisted(monkeypatch):
    """The addresses that look-ups leave out. `make chaos` changes a real hosts file."""

    async def look_up(discovery, original=Discovery.look_up):
        return {key for key in await original(discovery) if key[1] not in addresses}

    addresses = set()
    monkeypatch.setattr(Discovery, "look_up", look_up)
    monkeypatch.setattr("triptych_gateway.fleet.fleet.REFRESH_SECONDS", 0.005)
    return addresses


@pytest.fixture
def closed(monkeypatch):
    """The stages of the replicas that gateways have let go of."""

    async def close(replica, original=Replica.close):
        await original(replica)
        stages.append(stage_name(replica.stage))

    stages = []
    monkeypatch.setattr(Replica, "close", close)
    return stages


async def until_healthy(client, count):
    async with asyncio.timeout(20):
        while sum(each.healthy for each in (await client.status()).workers) != count:  # noqa: ASYNC110
            await asyncio.sleep(0.002)


async def test_a_prefill_worker_leaves_while_its_request_waits_for_the_encoder(
    stack, unlisted, closed
):
    async with fleet(stack.model, [1, 2, 1]) as ours:
        leaving, staying = (each.server.address for each in ours.prefill)
        unlisted.add(staying)
        await eventually(lambda: closed == ["prefill"])
        [encoder] = ours.encoder
        pool = encoder._pools[0].allocator
        async with pool.reserve(pool.capacity):  # so the Encode call cannot answer
            asking = asyncio.create_task(ours.client.generate(CAT, **GREEDY))
            await eventually(lambda: encoder.describe().load.active_requests)
            unlisted.symmetric_difference_update({leaving, staying})
            await eventually(lambda: closed == ["prefill"] * 2)
        reference_for(stack.model).assert_parity(await asking, CAT, 8)
        assert [bool(each.describe().load.batches) for each in ours.prefill] == [False, True]
        assert not ours.gateway.server.tasks.crashed.is_set()


async def test_a_worker_that_joins_gets_its_share_of_a_burst_and_no_more(stack, unlisted, closed):
    async with fleet(stack.model, [1, 2, 1]) as ours:
        newcomer = ours.prefill[0]
        unlisted.add(newcomer.server.address)
        await eventually(lambda: closed)
        for at in range(6):
            await ours.client.generate("Hi", cache_salt=str(at), max_tokens=1)
        unlisted.clear()
        await until_healthy(ours.client, 4)
        [encoder] = ours.encoder
        pool = encoder._pools[0].allocator
        async with pool.reserve(pool.capacity):  # so all choose before any has called
            burst = asyncio.gather(
                *(ours.client.generate(CAT, cache_salt=str(at), max_tokens=1) for at in range(6))
            )
            await eventually(lambda: encoder.describe().load.active_requests == 6)
        [answer, *_] = await burst
        assert newcomer.describe().load.tokens_computed == 3 * answer.usage.prompt_tokens


@pytest.mark.parametrize("role", WORKERS)
async def test_a_worker_that_leaves_in_mid_call_finishes_it(stack, unlisted, role):
    async with fleet(stack.model, [1, 1, 1]) as ours:
        [worker] = getattr(ours, role)
        with paused(worker.device.thread):
            asking = asyncio.create_task(ours.client.generate(CAT, **GREEDY))
            await eventually(lambda: worker.describe().load.active_requests)
            unlisted.add(worker.server.address)
            await until_healthy(ours.client, 2)
        unlisted.clear()
        reference_for(stack.model).assert_parity(await asking, CAT, 8)


async def test_an_error_in_a_requests_background_work_ends_no_gateway(stack, monkeypatch, caplog):
    async def broken(keeper, worker, holder_id, original=LeaseKeeper._keep):
        await original(keeper, worker, holder_id)
        raise RuntimeError("a bug")

    monkeypatch.setattr(LeaseKeeper, "_keep", broken)
    await stack.client.generate(CAT, **GREEDY)
    await eventually(lambda: "a bug" in caplog.text)
    assert not stack.gateway.server.tasks.crashed.is_set()


async def test_replicas_that_come_and_go_leave_nothing_behind(stack, unlisted, closed):
    async def holdings_after(rounds):
        for _ in range(rounds):
            closed.clear()
            unlisted.add(ours.decode[0].server.address)
            await eventually(lambda: closed)
            unlisted.clear()
            await until_healthy(ours.client, 3)
        gc.collect()
        replicas = sum(type(each) is Replica for each in gc.get_objects())
        return replicas, len(asyncio.all_tasks()), psutil.Process().num_fds()

    async with fleet(stack.model, [1, 1, 1]) as ours:
        before, after = await holdings_after(5), await holdings_after(60)
    growth = [now - then for now, then in zip(after, before, strict=True)]
    assert max(growth) < 30  # polls that are under way count too


@asynccontextmanager
async def with_a_small_worker(stack, role, **pool):
    addresses = {f"{each}_addresses": [getattr(stack, each).server.address] for each in WORKERS}
    async with serve(role, stack.model, **pool) as small:
        addresses[f"{role}_addresses"].append(small.server.address)
        async with (
            serve("gateway", stack.model, recovery_seconds=0.5, **addresses) as gateway,
            AsyncClient(gateway.server.address) as client,
        ):
            await until_healthy(client, 4)
            yield small, client


@pytest.mark.parametrize(
    ("role", "pool"),
    [
        ("decode", {"kv_pool_tokens": 64}),
        ("prefill", {"kv_pool_tokens": 64}),
        ("prefill", {"embedding_pool_tokens": 16}),
        ("encoder", {"embedding_pool_tokens": 16}),
    ],
)
async def test_a_small_worker_gets_only_the_requests_that_it_holds(stack, role, pool):
    def asking(side):
        return [message("user", "What?", [photo(size=(side, side))])]

    async with with_a_small_worker(stack, role, **pool) as (small, client):
        for side in range(280, 284):
            answer = await client.generate(asking(side), cache_salt=str(side), **GREEDY)
            reference_for(stack.model).assert_parity(answer, asking(side), 8)
            assert await client.embed(photo(size=(side, side)))
        assert small.describe().load.batches == 0
        await asyncio.gather(*(client.generate(asking(side), **GREEDY) for side in range(56, 60)))
        assert small.describe().load.batches > 0


async def test_a_prompt_is_not_too_long_because_the_larger_worker_is_away(stack):
    addresses = {f"{each}_addresses": [getattr(stack, each).server.address] for each in WORKERS}
    async with (
        serve("decode", stack.model, kv_pool_tokens=64) as small,
        serve("decode", stack.model) as large,
    ):
        addresses["decode_addresses"] = [small.server.address, large.server.address]
        async with (
            serve("gateway", stack.model, **addresses) as gateway,
            AsyncClient(gateway.server.address) as client,
        ):
            await until_healthy(client, 4)
            await crash(large)
            await until_healthy(client, 3)
            with pytest.raises(Unavailable, match="a worker that holds more tokens is away"):
                await client.generate("x" * 100, **GREEDY)


async def test_the_wait_for_a_large_enough_worker_is_bounded(stack, unlisted):
    async with with_a_small_worker(stack, "decode", kv_pool_tokens=64) as (_, client):
        with paused(stack.prefill.device.thread):
            asking = asyncio.create_task(client.generate("x" * 100, min_tokens=8, **GREEDY))
            await eventually(lambda: stack.prefill.describe().load.active_requests)
            unlisted.add(stack.decode.server.address)
            await until_healthy(client, 3)
        with pytest.raises(TriptychError, match="no decode worker that is ready holds 126 tokens"):
            await asking
