"""Bounds a queue by the size of what is in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triptych.errors import Overloaded


class Admission:
    def __init__(self, unit: str, flag: str, limit: Callable[[], int]) -> None:
        self.used = 0
        self.limit = limit
        self.refusal = f"too many {unit} are waiting ({flag}); try again soon"

    @contextmanager
    def place(self) -> Iterator["Place"]:
        place = Place(self)
        try:
            yield place
        finally:
            place.give_back(place.size)


class Place:
    """One request's share."""

    def __init__(self, admission: Admission) -> None:
        self.size = 0
        self._admission = admission

    def take(self, size: int) -> None:
        """A request that is alone always gets in: waiting would not help it."""
        admission = self._admission
        if admission.used > self.size and admission.used + size > admission.limit():
            raise Overloaded(admission.refusal)
        self.size += size
        admission.used += size

    def give_back(self, size: int) -> None:
        size = min(size, self.size)
        self.size -= size
        self._admission.used -= size
