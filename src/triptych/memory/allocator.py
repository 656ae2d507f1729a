"""Hands out the rows of a pool, and keeps their contents until it must reuse them."""

import heapq
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager

from triptych.errors import Unavailable
from triptych.rpc.admission import WaitingLine


class Allocator:
    """The reference counts and the cache index of a pool's rows.

    A row is the unit that a pool lends: a block in the KV pool, and one image token's embedding in
    the embedding pool. Whatever may still touch a row holds a reference: a sequence, a lease, a
    write in flight. Rows that are remembered under a key count as free once nobody holds them, and
    are taken last.

    Call it from the event loop only.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.on_free: Callable[[], None] = lambda: None
        self.waiting = 0  # reservations in the queue
        self.stranded = 0  # rows that a silent peer may yet write to
        # Lowest first: rows then lie in long runs, which NIXL moves ten times faster.
        self._blank = list(range(capacity))
        # Rows that are cached but held by nobody, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._references = [0] * capacity
        self._rows_by_key: dict[bytes, list[int]] = {}
        self._key_by_row: dict[int, bytes] = {}
        self._line = WaitingLine()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def used(self) -> int:
        return self.capacity - self.free

    @property
    def cached(self) -> int:
        return len(self._key_by_row)

    def allocate(self, count: int) -> list[int]:
        """Take `count` free rows now, evicting cached ones if there are too few blank ones."""
        if count > self.free:
            raise RuntimeError(f"{count} rows wanted, but {self.free} are free")
        while len(self._blank) < count:
            least_recent = next(iter(self._idle))
            self.forget(self._key_by_row[least_recent])
        rows = [heapq.heappop(self._blank) for _ in range(count)]
        for row in rows:
            self._references[row] = 1
        return rows

    @asynccontextmanager
    async def reserve(self, count: int) -> AsyncIterator[list[int]]:
        """Queue for `count` rows, and hold them for the length of the `async with`."""
        if count > self.capacity:
            raise RuntimeError(f"{count} rows wanted, but the pool has {self.capacity}")
        # Text needs no rows, so it does not queue behind images.
        rows = await self._allocate_in_turn(count) if count else []
        try:
            yield rows
        finally:
            self.release(rows)

    def retain(self, rows: Iterable[int]) -> None:
        """Add a reference to each row. They must be held already, or have just been found."""
        for row in rows:
            if row in self._idle:
                del self._idle[row]
            elif not self._references[row]:
                raise RuntimeError(f"row {row} is not allocated")
            self._references[row] += 1

    def release(self, rows: Sequence[int]) -> None:
        """Drop a reference to each row. One that nobody holds any more becomes free."""
        # From the end, so that a prefix outlives what follows it.
        for row in reversed(rows):
            if not self._references[row]:
                raise RuntimeError(f"row {row} is not allocated")
            self._references[row] -= 1
            if self._references[row]:
                continue
            if row in self._key_by_row:
                self._idle[row] = None
            else:
                heapq.heappush(self._blank, row)
        self._wake()

    def remember(self, key: bytes, rows: Sequence[int]) -> None:
        """Cache rows under a key. The caller holds them, and they are never written again."""
        if key not in self._rows_by_key:
            self._rows_by_key[key] = list(rows)
            self._key_by_row.update(dict.fromkeys(rows, key))

    def find(self, key: bytes) -> list[int] | None:
        """Return the rows that are cached under a key, and mark them as recently used.

        Retain them before anything else can allocate.
        """
        rows = self._rows_by_key.get(key)
        for row in rows or ():
            if row in self._idle:
                self._idle.move_to_end(row)
        return rows

    def count_idle(self, rows: Iterable[int]) -> int:
        """Count those of `rows` that nobody holds, which are free until they are retained."""
        return sum(row in self._idle for row in rows)

    def forget(self, key: bytes) -> None:
        """Take whatever is cached under a key out of the cache."""
        for row in self._rows_by_key.pop(key, ()):
            del self._key_by_row[row]
            if row in self._idle:
                del self._idle[row]
                heapq.heappush(self._blank, row)

    def forget_all(self) -> None:
        for key in list(self._rows_by_key):
            self.forget(key)

    def strand(self, change: int) -> None:
        """Change the count of stranded rows, which a silent peer may yet write to."""
        self.stranded += change
        self._wake()

    def check_within_reach(self, count: int) -> None:
        """Raise `Unavailable` if `count` rows cannot be had without the stranded ones.

        Waiting for those could take for ever, and would hold up the whole queue.
        """
        if count > self.capacity - self.stranded:
            raise Unavailable(f"{self.stranded} of the pool's rows wait on a silent worker")

    def _wake(self) -> None:
        self._line.wake()
        self.on_free()

    async def _allocate_in_turn(self, count: int) -> list[int]:
        def fits() -> bool:
            if self.free < count:
                self.check_within_reach(count)
            return self.free >= count

        self.waiting += 1
        try:
            await self._line.wait(count, fits)
            return self.allocate(count)
        finally:
            self.waiting -= 1
