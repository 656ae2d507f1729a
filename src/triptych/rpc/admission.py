"""Bounds a queue by the size of what is in it, and orders those that wait for room."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triptych.errors import Overloaded
from triptych.telemetry.requests import current_request


class Tally:
    """A total in which this process writes one cell. Other processes may write the others."""

    def __init__(self, cells: memoryview | None = None, own: int = 0) -> None:
        self._cells = cells or [0]
        self._own = own

    @property
    def total(self) -> int:
        return sum(self._cells)

    def add(self, amount: int) -> None:
        self._cells[self._own] += amount


class QueueLimit:
    """A bound on the tokens or bytes that all requests together may have waiting.

    `limit` is a function, because some limits grow with the number of workers.
    """

    def __init__(
        self, unit: str, flag: str, limit: Callable[[], int], tally: Tally | None = None
    ) -> None:
        self.tally = tally or Tally()
        self.limit = limit
        self.by_caller: Counter[str] = Counter()  # in this process
        self.refusal = f"too many {unit} are waiting ({flag}); try again soon"

    @property
    def used(self) -> int:
        return self.tally.total

    @contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        """An empty reservation. All that is added to it comes back when the block ends."""
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            reservation.release(reservation.size)


class Reservation:
    """One request's share of a `QueueLimit`."""

    def __init__(self, queue: QueueLimit) -> None:
        self.size = 0
        self._queue = queue
        self._caller = current_request().caller_name or ""

    def add(self, size: int) -> None:
        """Raises `Overloaded` past the limit, unless the request is alone: no wait would help."""
        is_alone = self._queue.used == self.size
        if not is_alone and (not self.fits(size) or self._crowds_others_out(size)):
            raise Overloaded(self._queue.refusal)
        self.add_regardless(size)

    def add_leaving_room(self, size: int) -> None:
        """However large a request is, it counts for less than the limit, so small ones get in."""
        self.add(min(size, math.ceil(self._queue.limit() * 7 / 8)))

    def fits(self, size: int) -> bool:
        return self._queue.used + size <= self._queue.limit()

    def add_regardless(self, size: int) -> None:
        """For what an admitted request needs to go on. Newcomers are refused in its place."""
        self.size += size
        self._queue.by_caller[self._caller] += size
        self._queue.tally.add(size)

    def release(self, size: int) -> None:
        self.add_regardless(-min(size, self.size))

    def _crowds_others_out(self, size: int) -> bool:
        """A named caller's further requests may bring its share up to what is left for others."""
        held = self._queue.by_caller[self._caller]
        return bool(self._caller) and held > self.size and not self.fits(held + 2 * size)


class WaitingLine:
    """Those that wait for room, in order of arrival.

    Small ones that fit may pass the first, up to half of its size in all, so it is never starved.
    """

    def __init__(self) -> None:
        self._first = asyncio.Lock()
        self._may_pass = 0
        self._has_changed = asyncio.Event()

    async def wait(self, size: int, fits: Callable[[], bool]) -> None:
        """Take the room before the next `await`."""
        if 0 < size <= self._may_pass and fits():
            self._may_pass -= size
            return
        async with self._first:
            self._may_pass = size // 2
            try:
                while not fits():
                    self._has_changed.clear()
                    await self._has_changed.wait()
            finally:
                self._may_pass = 0

    def wake(self) -> None:
        self._has_changed.set()
