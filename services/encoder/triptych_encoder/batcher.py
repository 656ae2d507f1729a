"""Gathers the units of all requests into batches, and encodes none twice."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from triptych.errors import InvalidRequest, TriptychError
from triptych.memory.allocator import Allocator
from triptych.runner.vision.inputs import TowerInput
from triptych.runner.vision.tower import VisionTower, kind_of
from triptych.transfer.leases import Outcome
from triptych.workers.device import Device

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class EncodeJob:
    key: bytes
    input: TowerInput | None  # until it has been encoded
    rows: list[int]
    claims: int = 0
    started: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: Outcome = field(default_factory=asyncio.Future)


@dataclass(frozen=True)
class Claim:
    rows: list[int]
    job: EncodeJob | None  # None when the rows were cached


class Batcher:
    """Never waits to fill a batch: whatever queued during one batch makes up the next."""

    def __init__(
        self, tower: VisionTower, rows: Allocator, device: Device, max_tokens: int
    ) -> None:
        self.batches = 0
        self.waiting: deque[EncodeJob] = deque()
        self._jobs: dict[bytes, EncodeJob] = {}  # waiting or running
        self._tower = tower
        self._rows = rows
        self._device = device
        self._max_tokens = max_tokens
        self._work = asyncio.Event()

    def has(self, key: bytes) -> bool:
        return key in self._jobs or self._rows.find(key) is not None

    def submit(self, key: bytes, unit: TowerInput, spare_rows: Iterator[int], count: int) -> None:
        """Claim it at once."""
        if not self.has(key):
            self._jobs[key] = job = EncodeJob(key, unit, list(islice(spare_rows, count)))
            self._rows.retain(job.rows)  # for the tower, whichever requests leave meanwhile
            self.waiting.append(job)
            self._work.set()

    @contextmanager
    def claim(self, key: bytes) -> Iterator[Claim]:
        """Pins a unit that it `has`. A waiting job ends with its last claim."""
        job = self._jobs.get(key)
        claim = Claim(job.rows if job else self._rows.find(key) or [], job)
        self._rows.retain(claim.rows)
        if job:
            job.claims += 1
        try:
            yield claim
        finally:
            self._rows.release(claim.rows)
            if job:
                job.claims -= 1
                if not job.claims and not job.started.is_set():
                    self.waiting.remove(job)
                    self._end(
                        job,
                        TriptychError("another part of its request failed, or nobody wanted it"),
                    )

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            while self.waiting:
                await self._encode(self._next_batch())

    def _next_batch(self) -> list[EncodeJob]:
        batch = [self.waiting.popleft()]
        budget = self._max_tokens - len(batch[0].rows)
        while self.waiting and kind_of(self.waiting[0].input) == kind_of(batch[0].input):
            if (budget := budget - len(self.waiting[0].rows)) < 0:
                break
            batch.append(self.waiting.popleft())
        for job in batch:
            job.started.set()
        return batch

    async def _encode(self, batch: list[EncodeJob]) -> None:
        try:
            inputs, rooms = [job.input for job in batch], [job.rows for job in batch]
            await self._device.run(self._tower.encode, inputs, rooms, [job.key for job in batch])
        except Exception as error:
            await self._device.run(self._tower.check_device)
            if len(batch) == 1:
                self._end(batch[0], _explain(error))
                return
            for job in batch:  # find the culprit, so that it fails alone
                await self._encode([job])
            return
        self.batches += 1
        for job in batch:
            self._rows.remember(job.key, job.rows)
            self._end(job, None)

    def _end(self, job: EncodeJob, error: TriptychError | None) -> None:
        del self._jobs[job.key]
        job.input = None
        job.outcome.set_result(error)
        self._rows.release(job.rows)


def _explain(error: Exception) -> TriptychError:
    if isinstance(error, ValueError | InvalidRequest):  # the first is how processors refuse a size
        return InvalidRequest(f"cannot encode an image: {error}")
    logger.error("an encode failed", exc_info=error)
    return TriptychError(f"cannot encode an image: {error}")
