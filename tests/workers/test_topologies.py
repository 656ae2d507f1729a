"""Every arrangement of the stages, and both ways of moving a tensor."""

import asyncio
from collections import Counter

import pytest

from tests.support.by_hand import ByHand
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import WORKERS, eventually, fleet, paused, refused, running_stack
from triptych import TriptychError, message
from triptych.transfer.agent import NixlAgent
from triptych.transfer.transports import UcxLog

WIDE, TALL = photo("chelsea", (200, 90)), photo("rocket", (70, 180))
TWO_IMAGES = [message("user", "What differs?", [WIDE, TALL])]
ARRANGEMENTS = [("e+p+d", "read"), ("e+pd", "write"), ("ep+d", "write"), ("epd", "write")]


@pytest.fixture(scope="module", params=ARRANGEMENTS, ids=" ".join)
def arrangement(request):
    return dict(zip(("topology", "transfer"), request.param, strict=True))


@pytest.fixture(scope="module")
async def arranged(arrangement, tiny):
    async with running_stack(tiny("qwen3_vl"), max_batch_tokens=11, **arrangement) as stack:
        yield stack


@pytest.fixture
async def stack(arranged):
    await arranged.clear_caches()
    yield arranged
    await arranged.assert_nothing_held()


async def check(stack, messages, tokens=24):
    answer = await stack.client.generate(messages, temperature=0, max_tokens=tokens)
    reference_for(stack.model).assert_parity(answer, messages, tokens)
    return answer


async def test_parity_and_only_what_must_move_does(stack, arrangement, monkeypatch):
    moved = Counter()

    async def counted(agent, operation, pool, *rest, original=NixlAgent._move):
        if pool.name != "probe":
            moved[operation, pool.name] += 1
        return await original(agent, operation, pool, *rest)

    monkeypatch.setattr(NixlAgent, "_move", counted)
    await check(stack, TWO_IMAGES)
    topology, operation = arrangement["topology"], arrangement["transfer"]
    assert moved[operation, "embeddings"] == (2 if "e+" in topology else 0)
    assert moved[operation, "kv"] == ("+d" in topology)
    assert all(each == operation for each, _ in moved)
    workers = (await stack.http.get("/status")).json()["workers"]
    assert [each["role"] for each in workers] == list(WORKERS)
    assert len({each["address"] for each in workers}) == len(topology.split("+"))
    assert len(await stack.client.measure_links()) == topology.count("+")


async def test_eight_at_once_and_a_follow_up(stack):
    requests = [
        [message("user", "Tell me. " * (1 + 5 * at), [WIDE, TALL][: at % 3])] for at in range(8)
    ]
    await asyncio.gather(*(check(stack, each) for each in requests))
    later = await check(stack, [*requests[2], message("assistant", "No."), message("user", "Why?")])
    assert later.usage.cached_tokens > 100


@pytest.mark.parametrize("family", ["smolvlm", "llava_next"])
async def test_small_pools_neither_deadlock_nor_change_an_answer(tiny, arrangement, family):
    options = {"kv_pool_tokens": 192, "embedding_pool_tokens": 100, **arrangement}
    requests = [[message("user", "?" * at, [photo(size=(90 + at, 30))])] for at in range(1, 9)]
    async with running_stack(tiny(family), **options) as small:
        await asyncio.gather(*(check(small, each, tokens=40) for each in requests))
        await small.assert_nothing_held()


@pytest.mark.parametrize("role", WORKERS)
async def test_a_cancel_frees_everything_and_spares_the_next_request(stack, role):
    worker = getattr(stack, role)
    with paused(worker.device.thread):
        doomed = asyncio.create_task(stack.client.generate(TWO_IMAGES, ignore_eos=True))
        await eventually(lambda: any(pool.used_rows for pool in worker.describe().load.pools))
        await asyncio.sleep(0.1)
        doomed.cancel()
        await eventually(lambda: not worker.describe().load.active_requests)
    await check(stack, [message("user", "What differs?", [TALL, WIDE])])


async def test_a_cancel_in_mid_answer_stops_it(stack):
    start = stack.decode.describe().load.batches
    stream = stack.client.stream(TWO_IMAGES, max_tokens=900, ignore_eos=True)
    for _ in range(4):
        await anext(stream)
    await stream.aclose()
    await stack.assert_nothing_held()
    assert stack.decode.describe().load.batches - start < 100


async def test_a_stale_or_altered_ticket_is_an_error(stack):
    async with ByHand(stack, TWO_IMAGES) as walk:
        prefill = await walk.prefill_request()
        decode = await walk.decode_request(prefill)
        await stack.clear_caches()
        prefill.images[1].segments[0].ticket.lease_id = (
            prefill.images[0].segments[0].ticket.lease_id
        )
        with refused("INVALID_ARGUMENT", "differs from the one that was issued"):
            await stack.stub("prefill").Prefill(prefill)
    await check(stack, [message("user", "Another prompt takes the blocks. " * 4)])
    with refused("NOT_FOUND", "stale"):
        await walk.decode(decode)


async def test_replicas_keep_each_request_within_one_worker(tiny):
    async with fleet(tiny("smolvlm"), [2], topology="epd") as ours:
        pictures = [photo(size=(96, 60 + at)) for at in range(6)]
        await asyncio.gather(
            *(check(ours, [message("user", "What?", [each])]) for each in pictures)
        )
        loads = [worker.describe().load for worker in ours.decode]
    assert all(load.tiles_encoded and not load.rows_received for load in loads)


async def test_read_is_refused_over_tcp(tiny, monkeypatch):
    monkeypatch.setattr(UcxLog, "transport", lambda log, agent, direction: "tcp")
    monkeypatch.delattr(NixlAgent, "read")
    async with running_stack(tiny("llava"), transfer="read") as stack:
        with pytest.raises(TriptychError, match=r"--transfer read is refused.* is tcp") as raised:
            await stack.client.generate("Hi", min_tokens=2)
        await stack.assert_nothing_held()
    assert raised.value.code == "FAILED_PRECONDITION"


async def test_a_lease_that_ends_under_a_read_is_never_believed(tiny, monkeypatch):
    async def interrupted(agent, *arguments, original=NixlAgent.read):
        stack.prefill.leases.release(request.handoff.ticket.lease_id)
        await original(agent, *arguments)

    async with (
        running_stack(tiny("llava"), transfer="read") as stack,
        ByHand(stack, TWO_IMAGES) as walk,
    ):
        request = await walk.decode_request()
        monkeypatch.setattr(NixlAgent, "read", interrupted)
        with refused("NOT_FOUND", "stale"):
            await walk.decode(request)
        assert not stack.decode.describe().load.pools[0].cached_rows
