"""Bounds a queue by the size of what is in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triptych.errors import Overloaded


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

    def add(self, size: int) -> None:
        """Raises `Overloaded` past the limit, unless the request is alone: no wait would help."""
        is_alone = self._queue.used == self.size
        if not is_alone and not self.fits(size):
            raise Overloaded(self._queue.refusal)
        self.add_regardless(size)

    def fits(self, size: int) -> bool:
        return self._queue.used + size <= self._queue.limit()

    def add_regardless(self, size: int) -> None:
        """For what an admitted request needs to go on. Newcomers are refused in its place."""
        self.size += size
        self._queue.tally.add(size)

    def release(self, size: int) -> None:
        size = min(size, self.size)
        self.size -= size
        self._queue.tally.add(-size)
