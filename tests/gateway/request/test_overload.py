"""Full queues, full pools and slow readers."""

import asyncio
from collections import Counter

import httpx
import pytest

from tests.support.by_hand import ByHand
from tests.support.pictures import data_url, photo
from tests.support.stack import WORKERS, eventually, paused, refused, running_stack
from triptych import TriptychError, message
from triptych import v1 as pb
from triptych_gateway.outputs import outbox
from triptych_gateway.outputs.outbox import Outbox

CAT = [message("user", "What is this?", [photo("chelsea")])]


@pytest.mark.parametrize("limit", [{"max_queued_tokens": 3000}, {"max_queued_bytes": 3_000_000}])
async def test_200_large_images_each_get_an_answer_or_a_429_and_text_goes_on(stack, limit):
    image = {"type": "image_url", "image_url": {"url": data_url(photo(size=(560, 560)))}}
    request = {"messages": [{"role": "user", "content": [image]}], "max_tokens": 2}
    workers = {role: getattr(stack, role) for role in WORKERS}
    async with (
        running_stack(stack.model, running=workers, **limit) as small,
        httpx.AsyncClient(limits=httpx.Limits(), timeout=120, trust_env=False) as http,
    ):
        url = f"{small.gateway.url}/v1/chat/completions"
        with paused(stack.encoder.device.thread):
            posts = [asyncio.create_task(http.post(url, json=request)) for _ in range(200)]
            await eventually(lambda: sum(post.done() for post in posts) > 150, seconds=60)
            assert (await small.http.get("/health")).status_code == 200
            assert (await small.client.generate("Hi", max_tokens=4, min_tokens=4)).token_ids
        responses = await asyncio.gather(*posts)
    statuses = Counter(response.status_code for response in responses)
    assert statuses.keys() == {200, 429}
    refusal = next(response for response in responses if response.status_code == 429)
    assert refusal.headers["retry-after"] == "2"
    assert "--" + next(iter(limit)).replace("_", "-") in refusal.json()["error"]["message"]


async def test_a_worker_bounds_its_own_queue(stack):
    options = {
        "prefill": {"max_queued_tokens": 1, "kv_pool_tokens": 64, "embedding_pool_tokens": 1}
    }
    async with (
        running_stack(stack.model, **options) as small,
        ByHand(small, [message("user", "x" * 20)]) as walk,
    ):
        request = await walk.prefill_request()
        with paused(small.prefill.device.thread):
            first = small.stub("prefill").Prefill(request)
            await eventually(lambda: small.prefill.describe().load.active_requests)
            second = small.stub("prefill").Prefill(request)
            with refused("RESOURCE_EXHAUSTED", "--max-queued-tokens"):
                await second
            assert (await second.trailing_metadata())["retry-after"] == "2"
            with pytest.raises(TriptychError, match="--max-queued-tokens"):
                await small.client.generate("x" * 20)
        assert (await first).HasField("token")


async def test_when_decode_refuses_prefills_blocks_are_freed_and_the_answer_goes_on(stack):
    options = {"temperature": 0, "max_tokens": 20, "min_tokens": 20}
    expected = await stack.client.generate(CAT, **options)
    await stack.clear_caches()
    with stack.decode.handling(pb.STAGE_DECODE, "another", tokens=10**9):
        stream = stack.client.stream(CAT, **options)
        responses = [await anext(stream)]
        await eventually(lambda: not stack.held("prefill"))
    responses += [response async for response in stream]
    assert "".join(response.text for response in responses) == expected.text


async def test_disconnects_during_a_stalled_transfer_outnumber_the_pools(stack):
    async with running_stack(stack.model, embedding_pool_tokens=30, kv_pool_tokens=128) as small:
        with paused(small.encoder._agent._thread):
            for at in range(8):
                asking = small.client.generate("Hi", images=[photo(size=(120 + at, 90))])
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(asking, 0.2)
        await small.assert_nothing_held()
        assert (await small.client.generate(CAT, max_tokens=2)).token_ids


async def test_a_request_that_stranded_rows_would_block_fails_over_instead(stack):
    async with ByHand(stack, CAT) as walk:
        request = await walk.prefill_request()
        for pool in stack.prefill._pools:
            rows = pool.allocator.allocate(pool.allocator.free)
            asking = stack.stub("prefill").Prefill(request)
            await eventually(lambda: stack.prefill.describe().load.active_requests)
            pool.allocator.strand(len(rows))
            with refused("UNAVAILABLE", "wait on a silent worker"):
                await asking
            pool.allocator.strand(-len(rows))
            pool.allocator.release(rows)


async def test_a_client_that_does_not_read_holds_nothing_on_the_workers(stack):
    stream = stack.client.stream(CAT, max_tokens=300, ignore_eos=True, logprobs=20)
    responses = [await anext(stream) for _ in range(2)]
    await stack.assert_nothing_held()
    responses += [response async for response in stream]
    assert sum(len(response.tokens) for response in responses) == 300


async def test_an_answer_that_lies_unread_is_dropped_with_an_error(monkeypatch):
    async def produce(send):
        for piece in "abc":
            send(piece)

    monkeypatch.setattr(outbox, "UNREAD_SECONDS", 0.01)
    stream = Outbox().relay(produce)
    assert await anext(stream) == "a"
    await asyncio.sleep(0.05)
    with pytest.raises(TriptychError, match="unread"):
        await anext(stream)
