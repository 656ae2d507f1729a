"""Lets a client ask which stage its request is in.

The answer's own stream cannot say so, because its HTTP status waits for the first token.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ProgressBoard:
    """The running requests of this process that came with a `progress_id`."""

    def __init__(self) -> None:
        self._stage_readers: dict[str, Callable[[], str]] = {}

    @contextmanager
    def showing(self, progress_id: str, read_stage: Callable[[], str]) -> Iterator[None]:
        """Shows a request while the block runs. Of two with one id, the first keeps it."""
        if not progress_id or progress_id in self._stage_readers:
            yield
            return
        self._stage_readers[progress_id] = read_stage
        try:
            yield
        finally:
            del self._stage_readers[progress_id]

    def stage_of(self, progress_id: str) -> str | None:
        read_stage = self._stage_readers.get(progress_id)
        return read_stage() if read_stage else None
