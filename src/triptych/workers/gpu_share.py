"""Divides a GPU's free memory among the KV pools of the workers that start on it together.

Each worker has a file in the GPU's folder, which it keeps locked for as long as it lives. A pool is
sized only when all of those workers have loaded their weights, and one pool at a time.
"""

import asyncio
import fcntl
import json
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path

from triptych.errors import StartupError
from triptych.workers.device_claims import try_lock

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class MemoryClaim:
    """What one worker still wants of a GPU's free memory."""

    is_loading: bool = True
    pool_weight: int = 0  # its part of what is left for pools, until it has taken that
    reserved_bytes: int = 0  # to be left free for it


class GpuShare:
    """One worker's place among those on its GPU."""

    def __init__(self, folder: Path, claim: MemoryClaim) -> None:
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            files = (try_lock(folder / f"worker.{nth}") for nth in count())
            self._file = next(file for file in files if file is not None)
        except OSError as error:
            raise StartupError(f"cannot write in --claims-folder: {error}") from None
        self._publish(claim)

    def finish_loading(self) -> None:
        """Say that this worker has taken all the memory that it needs, but for its pool."""
        self._publish(replace(self._claim, is_loading=False))

    @asynccontextmanager
    async def turn(self, free_bytes: Callable[[], int]) -> AsyncIterator[int]:
        """Wait for the others, and yield the bytes that this worker's pool is to take now."""
        self.finish_loading()
        logger.info("the KV pool is sized once every worker on this GPU has loaded its weights")
        while (lock := self._try_turn()) is None:  # noqa: ASYNC110 (other processes set no event)
            await asyncio.sleep(POLL_SECONDS)
        try:
            claims = self._live_claims()
            spare = free_bytes() - sum(claim.reserved_bytes for claim in claims)
            weights = sum(claim.pool_weight for claim in claims)
            yield max(0, spare) * self._claim.pool_weight // weights
            self._publish(replace(self._claim, pool_weight=0))
        finally:
            os.close(lock)

    def is_alone(self) -> bool:
        return len(self._live_claims()) == 1

    def close(self) -> None:
        os.close(self._file)

    def _try_turn(self) -> int | None:
        if any(claim.is_loading for claim in self._live_claims()):
            return None
        return try_lock(self._folder / "turn")

    def _publish(self, claim: MemoryClaim) -> None:
        self._claim = claim
        # One write of a fixed length, so that nobody reads half of it.
        os.pwrite(self._file, json.dumps(asdict(claim)).ljust(200).encode(), 0)

    def _live_claims(self) -> list[MemoryClaim]:
        claims = []
        for path in self._folder.glob("worker.*"):
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:  # so its worker lives
                    claims.append(MemoryClaim(**json.loads(file.read() or "{}")))
        return claims
