"""Tickets and leases, through the stages' own services."""

import asyncio
import socket
from types import SimpleNamespace

import grpc
import pytest
import torch

from tests.support.by_hand import ByHand
from tests.support.pictures import photo
from tests.support.stack import eventually, paused, refused, running_stack, serve
from triptych import message
from triptych import v1 as pb
from triptych.memory.pool import Pool
from triptych.rpc.calls import open_channel
from triptych.transfer.agent import NixlAgent

CAT = [message("user", "What is this?", [photo("chelsea")])]
CUP = [message("user", "What is this?", [photo("coffee")])]


@pytest.fixture(scope="module")
async def consumer(shared_stack):
    """An agent of the test's own, with room for embeddings."""
    device = shared_stack.encoder.device
    agent = NixlAgent("consumer", device.new_thread("test"), loopback_only=True)
    pool = Pool("room", 64, {"embeddings": (64,)}, device.dtype, device.torch)
    await agent.register(pool)
    return SimpleNamespace(agent=agent, pool=pool)


@pytest.fixture
async def transfer(stack, consumer):
    """A request for all the rows of a fresh image."""
    consumer.pool.rows.zero_()
    async with ByHand(stack, CAT) as walk:
        [segment] = (await walk.prefill_request()).images[0].segments
        yield pb.TransferRequest(
            ticket=segment.ticket,
            transfer_id="first",
            rows=[segment.rows],
            destination=consumer.agent.destination(consumer.pool, list(range(segment.rows.count))),
        )


async def test_messages_do_not_grow_with_the_tensors(stack, monkeypatch):
    """Measures what the gateway and the workers really send each other."""
    seen = []

    def record(kind):
        return lambda data: seen.append(kind.FromString(data)) or data

    class Recorder(grpc.aio.ServerInterceptor):
        async def intercept_service(self, continuation, details):
            handler = await continuation(details)
            _, service, method = details.method.split("/")
            if service.split(".")[-1] in ("GatewayService", "WorkerService", "Health"):
                return handler
            return handler._replace(
                request_deserializer=record(getattr(pb, f"{method}Request")),
                response_serializer=lambda reply: seen.append(reply) or reply.SerializeToString(),
            )

    def recording_server(interceptors, original=grpc.aio.server, **options):
        return original(interceptors=[Recorder(), *interceptors], **options)

    async def measure(stack, size):
        seen.clear()
        await stack.client.generate("What?", images=[photo(size=size)], max_tokens=2, min_tokens=2)
        await stack.assert_nothing_held()
        sizes, moved = {}, 0
        for each in seen:
            moved += getattr(each, "written_bytes", 0)
            if hasattr(each, "prompt"):
                each.prompt.ClearField("token_ids")
            name = type(each).__name__
            sizes[name] = max(sizes.get(name, 0), each.ByteSize())
        del sizes["EncodeRequest"]  # it carries the image file
        return sizes, moved

    monkeypatch.setattr(grpc.aio, "server", recording_server)
    async with running_stack(stack.model) as recorded:
        small, small_moved = await measure(recorded, (56, 56))
        large, large_moved = await measure(recorded, (560, 560))
    assert large_moved > 15 * small_moved > 0
    assert {"EncodeResponse", "PrefillRequest", "TransferRequest", "DecodeRequest"} <= large.keys()
    for name, size in large.items():
        assert size <= small[name] + 16, name  # a few numbers need one more byte


async def test_rows_land_where_asked_and_a_lease_serves_twice(stack, consumer, transfer):
    owner, rows = stack.stub("encoder", "Transfer"), consumer.pool.rows
    count = transfer.rows[0].count
    assert (await owner.Transfer(transfer)).written_bytes == count * 64 * 4
    lease = stack.encoder.leases.get(transfer.ticket.lease_id)
    assert torch.equal(rows[:count], lease.pool.rows[lease.rows])
    scattered = pb.TransferRequest(
        ticket=transfer.ticket,
        transfer_id="second",
        rows=[pb.Range(start=5, count=3), pb.Range(start=1, count=1)],
        destination=consumer.agent.destination(consumer.pool, [60, 50, 51, 52]),
    )
    await owner.Transfer(scattered)
    assert torch.equal(rows[[60, 50, 51, 52]], rows[[5, 6, 7, 1]])
    assert not rows[53:60].any()
    with refused("INVALID_ARGUMENT", "has been used"):
        await owner.Transfer(scattered)


@pytest.mark.parametrize(
    ("holder", "field", "value", "cause"),
    [
        (lambda r: r.rows[0], "start", 1, "rows must name"),
        (lambda r: r.rows[0], "count", 2**32 - 1, "rows must name"),
        (lambda r: r.rows[0], "count", 1, "the room has"),
        (lambda r: r.ticket.embedding.grid, "width_patches", 2, "differs"),
        (lambda r: r.destination, "agent_metadata", b"short", "checksum"),
        (lambda r: r.destination.descriptors[0], "address", 2**64 - 256, "whole rows"),
        (lambda r: r.destination.descriptors[0], "address", 4096, "not registered"),
    ],
)
async def test_a_bad_transfer_writes_nothing(
    stack, consumer, transfer, holder, field, value, cause
):
    setattr(holder(transfer), field, value)
    with refused("INVALID_ARGUMENT", cause):
        await stack.stub("encoder", "Transfer").Transfer(transfer)
    assert not consumer.pool.rows.any()


async def test_an_abort_that_comes_first_stops_the_transfer(stack, consumer, transfer):
    owner = stack.stub("encoder", "Transfer")
    await owner.Abort(pb.AbortRequest(lease_id=transfer.ticket.lease_id, transfer_id="first"))
    with refused("INVALID_ARGUMENT", "aborted"):
        await owner.Transfer(transfer)
    assert not consumer.pool.rows.any()


async def test_both_ends_of_a_stalled_write_are_kept_until_it_ends(stack):
    def used(worker, name):
        return next(each.used_rows for each in worker.describe().load.pools if each.name == name)

    with paused(stack.encoder._agent._thread):
        asking = asyncio.create_task(stack.client.generate(CAT))
        await eventually(lambda: stack.encoder.transfers.writes)
        asking.cancel()
        await eventually(lambda: not stack.encoder.leases and not used(stack.prefill, "kv"))
        assert used(stack.encoder, "embeddings") == used(stack.prefill, "embeddings") > 0


async def test_a_stale_ticket_is_never_another_prompts_data(stack):
    async with running_stack(stack.model, lease_ttl_seconds=1) as short:
        async with ByHand(short, CAT) as walk:
            prefill = await walk.prefill_request()
            decode = await walk.decode_request(prefill)
            await short.assert_nothing_held()  # both leases expire
            await short.client.generate(CUP, max_tokens=4)
            await short.clear_caches()  # or the tickets would not be needed
            with refused("NOT_FOUND", "stale"):
                await short.stub("prefill").Prefill(prefill)
            with refused("NOT_FOUND", "stale"):
                await walk.decode(decode)
            with refused("NOT_FOUND", "stale"):
                renew = pb.RenewRequest(lease_ids=[decode.handoff.ticket.lease_id])
                await short.stub("prefill", "Transfer").Renew(renew)
        await short.assert_nothing_held()

        with paused(short.prefill._agent._thread), paused(short.encoder._agent._thread):
            asking = asyncio.create_task(short.client.generate(CAT, max_tokens=4, min_tokens=4))
            await eventually(lambda: short.encoder.leases)
            await asyncio.sleep(2)
            assert len(short.encoder.leases) == 1  # the gateway renews what it waits with
        assert len((await asking).token_ids) == 4


async def test_a_released_holder_gets_no_lease(stack):
    async with ByHand(stack, CAT) as walk:
        pass
    with refused("NOT_FOUND", "has been released"):
        await walk.prefill_request()


async def test_decode_refuses_another_prompts_blocks(stack):
    async with ByHand(stack, [message("user", "One")]) as walk:
        request = await walk.decode_request()
        request.prompt.token_ids[7] += 1
        with refused("INVALID_ARGUMENT", "another prompt"):
            await walk.decode(request)


@pytest.mark.parametrize(
    ("seed", "options", "cause"),
    [
        (1, {}, "weights or dtype differ"),
        (0, {"dtype": "bfloat16"}, "weights or dtype differ"),
        (0, {"block_size": 32}, "--block-size is 32"),
    ],
)
async def test_decode_refuses_blocks_that_it_would_misread(stack, tiny, seed, options, cause):
    model = tiny("qwen2_5_vl", seed) if seed else stack.model
    async with (
        serve("decode", model, **options) as other,
        open_channel(other.server.address) as channel,
        ByHand(stack, CAT) as walk,
    ):
        request = await walk.decode_request()
        with refused("FAILED_PRECONDITION", cause):
            await pb.DecodeServiceStub(channel).Decode(request).read()


async def test_only_allowed_owners_are_dialled(stack):
    with socket.create_server(("127.0.0.2", 0)) as mock:
        mock.setblocking(False)
        async with (
            serve("decode", stack.model, allowed_peers="127.0.0.1") as strict,
            open_channel(strict.server.address) as channel,
            ByHand(stack, CAT) as walk,
        ):
            request = await walk.decode_request()
            request.handoff.ticket.owner.address = f"127.0.0.2:{mock.getsockname()[1]}"
            with refused("PERMISSION_DENIED", "--allowed-peers"):
                await pb.DecodeServiceStub(channel).Decode(request).read()
        with pytest.raises(BlockingIOError):
            mock.accept()


async def test_room_comes_back_when_the_owner_has_stopped(stack):
    async with ByHand(stack, [message("user", "Hi")]) as walk:
        async with (
            serve("prefill", stack.model) as doomed,
            open_channel(doomed.server.address) as channel,
        ):
            reply = await pb.PrefillServiceStub(channel).Prefill(await walk.prefill_request())
        request = await walk.decode_request()
        request.handoff.CopyFrom(reply.handoff)
        with refused("UNAVAILABLE", doomed.server.address):
            await walk.decode(request)


async def test_one_image_may_come_in_segments(stack):
    whole = await stack.client.generate(CAT, temperature=0, max_tokens=8)
    async with ByHand(stack, CAT) as walk:
        request, again = await walk.prefill_request(), await walk.prefill_request()
        head, tail = request.images[0].segments[0], again.images[0].segments[0]
        head.rows.count = head.spans[0].count = 5
        for run in (tail.rows, tail.spans[0]):
            run.start, run.count = run.start + 5, run.count - 5
        request.images[0].segments.append(tail)
        assert await walk.decode(await walk.decode_request(request)) == whole.token_ids
