"""Hands out the rows of a pool."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from triptych.errors import Unavailable


class Allocator:
    """Counts references to each row. Call it from the event loop only.

    Whatever may still touch a row holds a reference: a sequence, a lease, a write in flight.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.on_free: Callable[[], None] = lambda: None
        # Lowest first: rows then lie in long runs, which NIXL moves ten times faster.
        self._free = list(range(capacity))
        self._references = [0] * capacity
        self.waiting = 0  # reservations in line
        self.stranded = 0  # rows that a silent peer may yet write to
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.capacity - self.free

    def allocate(self, count: int) -> list[int]:
        if count > self.free:
            raise RuntimeError(f"{count} rows wanted, but {self.free} are free")
        rows = [heapq.heappop(self._free) for _ in range(count)]
        for row in rows:
            self._references[row] = 1
        return rows

    @asynccontextmanager
    async def reserve(self, count: int) -> AsyncIterator[list[int]]:
        """Wait in line for rows, and hold them for the length of the block."""
        if count > self.capacity:
            raise RuntimeError(f"{count} rows wanted, but the pool has {self.capacity}")
        # Text needs no rows, so it does not queue behind images.
        rows = await self._allocate_in_turn(count) if count else []
        try:
            yield rows
        finally:
            self.release(rows)

    def strand(self, change: int) -> None:
        self.stranded += change
        self._freed.set()
        self.on_free()

    def check_within_reach(self, count: int) -> None:
        """Waiting for stranded rows could take for ever, and would hold up the whole line."""
        if count > self.capacity - self.stranded:
            raise Unavailable(f"{self.stranded} of the pool's rows wait on a silent worker")

    def retain(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._count(row, +1)

    def release(self, rows: Iterable[int]) -> None:
        for row in rows:
            if self._count(row, -1) == 0:
                heapq.heappush(self._free, row)
        self._freed.set()
        self.on_free()

    async def _allocate_in_turn(self, count: int) -> list[int]:
        self.waiting += 1
        try:
            async with self._queue:
                while self.free < count:
                    self.check_within_reach(count)
                    self._freed.clear()
                    await self._freed.wait()
                return self.allocate(count)
        finally:
            self.waiting -= 1

    def _count(self, row: int, change: int) -> int:
        if self._references[row] == 0:
            raise RuntimeError(f"row {row} is not allocated")
        self._references[row] += change
        return self._references[row]
