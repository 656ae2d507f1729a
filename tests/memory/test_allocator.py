"""How a pool's rows are handed out and taken back."""

import asyncio

import pytest

from triptych.memory.allocator import Allocator


async def test_a_large_reservation_is_not_starved_by_small_ones():
    rows, order = Allocator(4), []

    async def take(count):
        async with rows.reserve(count):
            order.append(count)

    async with rows.reserve(2):
        waiting = [asyncio.create_task(take(count)) for count in (3, 4, 2, 0)]
        await asyncio.sleep(0)
        waiting[0].cancel()
    await asyncio.wait(waiting)
    assert (order, rows.used) == ([0, 4, 2], 0)


def test_a_double_release_is_caught():
    rows = Allocator(2)
    taken = rows.allocate(1)
    rows.release(taken)
    with pytest.raises(RuntimeError, match="not allocated"):
        rows.release(taken)
