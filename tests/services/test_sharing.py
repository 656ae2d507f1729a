"""A small request waits for one step of a large one, and the large one still advances."""

import asyncio

import pytest

from tests.support.pictures import photo, saved
from tests.support.runners import plain_layout, sequence
from tests.support.stack import eventually, paused, refused, running_stack
from triptych import v1 as pb
from triptych.engine.scheduler import BatchLimits, Scheduler
from triptych.engine.sequence import SequenceState
from triptych.memory.allocator import Allocator
from triptych.protocol.pieces import PIECE_BYTES
from triptych.rpc.admission import QueueLimit
from triptych.runner.executor import DeviceExecutor
from triptych.runner.vision.tower import VisionTower


def prompts(scheduler, *lengths):
    added = [sequence(length, 1) for length in lengths]
    for each in added:
        each.prefill_only = True
        each.transcript.token_ids[0] = id(each) % 2**31  # so that none shares a block
        scheduler.add(each)
    return added


def step(scheduler):
    """The tokens that each sequence gets in the next step."""
    scheduler._admit_waiting(None)
    for each in scheduler.admitted:
        each.state = SequenceState.RUNNING
    plan = scheduler.schedule()
    scheduler.finish()
    return {chunk.sequence: chunk.end - chunk.start for chunk in plan.chunks}


@pytest.fixture
def scheduler():
    return Scheduler(Allocator(500), plain_layout(4), BatchLimits(64, 100, 100))


def test_a_short_prompt_is_in_the_next_step_and_a_long_one_keeps_half(scheduler):
    [long] = prompts(scheduler, 1000)
    assert step(scheduler) == {long: 100}
    medium, short = prompts(scheduler, 500, 31)
    assert step(scheduler) == {short: 31, medium: 19, long: 50}
    prompts(scheduler, *[20] * 10)
    assert [step(scheduler)[long] for _ in range(3)] == [50] * 3


def test_prompts_of_one_length_are_read_one_after_another(scheduler):
    first, second = prompts(scheduler, 150, 150)
    assert [step(scheduler) for _ in range(2)] == [{first: 100}, {first: 50, second: 50}]


def test_short_prompts_pass_one_that_waits_for_blocks_but_not_for_ever(scheduler):
    _, waiting, *short = prompts(scheduler, 1200, 1000, *[100] * 7)
    step(scheduler)
    assert list(scheduler.waiting) == [waiting, *short[5:]]


async def test_small_reservations_pass_one_that_waits_for_rows_but_not_for_ever():
    rows, order = Allocator(100), []

    async def reserve(count):
        async with rows.reserve(count):
            order.append(count)

    async with rows.reserve(60):
        waiting = [asyncio.create_task(reserve(count)) for count in (50, 10, 11, 12)]
        await asyncio.sleep(0)
    await asyncio.gather(*waiting)
    assert order == [10, 11, 50, 12]


def test_a_request_that_is_larger_than_the_queue_leaves_room_for_a_small_one():
    queue = QueueLimit("tokens", "--max-queued-tokens", lambda: 800)
    with queue.reserve() as large, queue.reserve() as small:
        large.add_leaving_room(5000)
        small.add_leaving_room(31)
        assert queue.used == 731


async def test_a_small_image_is_in_one_of_the_next_two_batches(tiny, monkeypatch):
    batches, encode = [], VisionTower.encode

    def noting(tower, inputs, destinations, *others):
        batches.append([len(rows) for rows in destinations])
        return encode(tower, inputs, destinations, *others)

    async with running_stack(tiny("qwen2_5_vl")) as stack:
        monkeypatch.setattr(VisionTower, "encode", noting)
        large = [photo("coffee", (224, 224)).rotate(angle) for angle in range(8)]
        asking = []
        with paused(stack.encoder.device.thread):
            for images, waiting in [(large, 7), ([photo(size=(56, 56))], 8)]:
                answer = stack.client.generate("Hi", images=images, max_tokens=1)
                asking.append(asyncio.create_task(answer))
                [encoder] = stack.encoder.stages
                await eventually(lambda: len(encoder._batcher.waiting) == waiting)  # noqa: B023
        await asyncio.gather(*asking)
    assert batches.index([4]) <= 2 < len(batches) - 5


async def test_large_files_reach_an_encoder_whole(stack):
    padded = [saved(photo(name)) + bytes(PIECE_BYTES * 2) for name in ("coffee", "rocket")]
    options = {"max_tokens": 8, "temperature": 0}
    plain = await stack.client.generate("Hi", images=[photo("coffee"), photo("rocket")], **options)
    assert (
        await stack.client.generate("Hi", images=padded, **options)
    ).token_ids == plain.token_ids
    with refused("INVALID_ARGUMENT", "out of place"):
        pieces = [pb.EncodeInPiecesRequest(), pb.EncodeInPiecesRequest(more=b"x")]
        await stack.stub("encoder").EncodeInPieces(iter(pieces))


async def test_a_short_prompt_starts_within_two_steps_of_a_long_one(tiny, monkeypatch):
    """One step is running when it comes, and the next has been planned."""
    steps, step = [], DeviceExecutor.start

    def noting(executor, plan):
        steps.append([len(chunk.sequence) for chunk in plan.chunks])
        return step(executor, plan)

    async with running_stack(tiny("qwen2_5_vl"), max_batch_tokens=64) as stack:
        monkeypatch.setattr(DeviceExecutor, "start", noting)
        with paused(stack.prefill.device.thread):
            long = asyncio.create_task(stack.client.generate("ab" * 400, max_tokens=1))
            await eventually(lambda: steps)
            short = asyncio.create_task(stack.client.generate("Hi", max_tokens=1))
            await eventually(lambda: stack.prefill.describe().load.active_requests == 2)
        await asyncio.gather(long, short)
    shared = [index for index, lengths in enumerate(steps) if min(lengths) < 64]
    assert shared[0] <= 2 < len(steps) - 8
