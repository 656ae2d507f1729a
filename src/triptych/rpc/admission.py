"""Bounds a queue by the size of what is in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triptych.errors import Overloaded


class QueueLimit:
    """A bound on the tokens or bytes that all requests together may have waiting.

    `limit` is a function, because some limits grow with the number of workers.
    """

    def __init__(self, unit: str, flag: str, limit: Callable[[], int]) -> None:
        self.used = 0
        self.limit = limit
        self.refusal = f"too many {unit} are waiting ({flag}); try again soon"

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
        self._queue.used += size

    def release(self, size: int) -> None:
        size = min(size, self.size)
        self.size -= size
        self._queue.used -= size
