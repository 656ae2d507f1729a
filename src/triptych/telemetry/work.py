"""Tells the time in which a request is worked on from the time in which it waits."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class BusyClock:
    """A stopwatch that runs while any of several overlapping tasks does."""

    def __init__(self) -> None:
        self._tasks = 0
        self._seconds_before = 0.0
        self._started_at = 0.0

    @property
    def seconds(self) -> float:
        return self._seconds_before + (time.perf_counter() - self._started_at if self._tasks else 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        self._seconds_before = self.seconds
        self._started_at = time.perf_counter()
        self._tasks += change


class WorkClock(BusyClock):
    """The work on one call: its own, and the whole of each batch that it is part of.

    Whatever else the call takes is waiting, so a new kind of queue needs no code to be counted.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_in_batch: Callable[[], bool] = bool

    @property
    def is_waiting(self) -> bool:
        return not (self._tasks or self.is_in_batch())

    def add(self, seconds: float) -> None:
        self._seconds_before += seconds
