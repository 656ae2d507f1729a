"""Lets a client ask which stage its request is in.

The answer's own stream cannot say so, because its HTTP status waits for the first token.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triptych.telemetry.requests import current_request


class ProgressBoard:
    """The running requests of this process that came with a `progress_id`, by their callers."""

    def __init__(self) -> None:
        self._stage_readers: dict[object, Callable[[], str]] = {}

    @contextmanager
    def showing(self, progress_id: str, read_stage: Callable[[], str]) -> Iterator[None]:
        """Shows a request while the block runs. Of two with one id, the first keeps it."""
        key = current_request().caller_name, progress_id
        if not progress_id or key in self._stage_readers:
            yield
            return
        self._stage_readers[key] = read_stage
        try:
            yield
        finally:
            del self._stage_readers[key]

    def stage_of(self, progress_id: str) -> str | None:
        read_stage = self._stage_readers.get((current_request().caller_name, progress_id))
        return read_stage() if read_stage else None
