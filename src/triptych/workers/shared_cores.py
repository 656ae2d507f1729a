"""Lets the workers of one host tell when they want the same CPU cores.

A decode step takes about as long for one answer as for eight. Left to run flat out, a lone answer
would take the cores from the very prompts that could share its steps.
"""

import asyncio
import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The next step runs during the rest, so answers keep a sixth of the time.
REST_PER_STEP = 6
LONGEST_REST_SECONDS = 0.12
POLL_SECONDS = 0.01


class SharedCores:
    """A file lock by which encoders and prefill workers ask decode for the CPU cores.

    A worker that dies loses its lock, and a frozen one can only slow answers down.
    """

    def __init__(self, lock_file: Path | None) -> None:
        self._file = lock_file and lock_file.open("a")

    @contextmanager
    def wanted(self) -> Iterator[None]:
        """Mark the cores as wanted while an encoder or a prefill worker computes."""
        is_marked = self._try_lock(fcntl.LOCK_SH)
        try:
            yield
        finally:
            if is_marked:
                self._try_lock(fcntl.LOCK_UN)

    async def pause_after_step(self, step_seconds: float) -> None:
        """Between two decode steps: rest a little while another worker wants the cores."""
        end = time.monotonic() + min(REST_PER_STEP * step_seconds, LONGEST_REST_SECONDS)
        while self._file and not self._try_lock(fcntl.LOCK_EX):
            left = end - time.monotonic()
            if left <= 0:
                return
            await asyncio.sleep(min(left, POLL_SECONDS))
        self._try_lock(fcntl.LOCK_UN)

    def _try_lock(self, kind: int) -> bool:
        if not self._file:
            return False
        try:
            fcntl.flock(self._file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
