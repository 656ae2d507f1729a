"""Gathers the units of all requests into batches, and encodes none twice."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from triptych.errors import InvalidRequest, TriptychError
from triptych.memory.allocator import Allocator
from triptych.models.weights.lora import LoraAdapter
from triptych.multimodal.item import Pixels, TowerInput, Units
from triptych.runner.vision.tower import VisionTower
from triptych.telemetry.requests import current_request
from triptych.telemetry.work import BusyClock, WorkClock
from triptych.transfer.leases import Outcome
from triptych.workers.device import Device

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class EncodeJob:
    """One unit that waits for the tower or is in it, with the embedding rows that it will fill."""

    key: bytes
    input: "TowerInput | None"  # until it has been encoded
    rows: list[int]
    adapter: LoraAdapter | None
    claims: list[WorkClock] = field(default_factory=list)  # a request's clock for each
    request_rows: float = math.inf  # of the smallest request that has claimed it
    started: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: Outcome = field(default_factory=asyncio.Future)


@dataclass(frozen=True)
class Claim:
    """One request's hold on a unit's embedding rows, which keeps them from being evicted."""

    rows: list[int]
    job: EncodeJob | None  # None when the rows were cached


class Batcher:
    """The queue of units in front of the vision tower.

    It never waits to fill a batch: whatever queued during one batch makes up the next. Batches go
    in turn to the oldest request and to the smallest, so that neither waits for the other's end.
    """

    def __init__(
        self,
        tower: VisionTower,
        allocator: Allocator,
        device: Device,
        max_tokens: int,
        clock: BusyClock,
    ) -> None:
        self.batches = 0
        self.rows_encoded = 0
        self._clock = clock
        self.waiting: deque[EncodeJob] = deque()
        self._jobs: dict[bytes, EncodeJob] = {}  # waiting or running
        self._running: list[EncodeJob] = []
        self._tower = tower
        self._allocator = allocator
        self._device = device
        self._max_tokens = max_tokens
        self._has_work = asyncio.Event()
        self._is_turn_of_smallest = True

    @property
    def unfinished_rows(self) -> int:
        return sum(len(job.rows) for job in self._jobs.values())

    def has(self, key: bytes) -> bool:
        """Whether the unit is cached, waiting or being encoded."""
        return key in self._jobs or self._allocator.find(key) is not None

    def submit(self, key: bytes, unit: TowerInput, spare_rows: Iterator[int], among: Units) -> None:
        """Queue a unit unless we have it already, taking its rows from `spare_rows`.

        The caller must `claim` it before it next awaits, since only its last claim can withdraw a
        job.
        """
        if not self.has(key):
            job = EncodeJob(key, unit, list(islice(spare_rows, among.unit_rows)), among.adapter)
            self._jobs[key] = job
            self._allocator.retain(job.rows)  # for the tower, whichever requests leave meanwhile
            self.waiting.append(job)
            self._has_work.set()

    @contextmanager
    def claim(self, key: bytes, request_rows: int) -> Iterator[Claim]:
        """Pin the rows of a unit that the batcher `has`. A waiting job ends with its last claim."""
        job = self._jobs.get(key)
        rows = job.rows if job else self._allocator.find(key)
        claim = Claim(rows or [], job)
        self._allocator.retain(claim.rows)
        work = current_request().work
        work.is_in_batch = lambda: any(work in each.claims for each in self._running)
        if job:
            job.claims.append(work)
            job.request_rows = min(job.request_rows, request_rows)
        try:
            yield claim
        finally:
            self._allocator.release(claim.rows)
            if job:
                job.claims.remove(work)
                if not job.claims and not job.started.is_set():
                    self.waiting.remove(job)
                    self._end(
                        job,
                        TriptychError("another part of its request failed, or nobody wanted it"),
                    )

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            with self._clock.running():
                while self.waiting:
                    await self._encode(self._next_batch())

    def _next_batch(self) -> list[EncodeJob]:
        order = list(self.waiting)
        if self._is_turn_of_smallest:
            order.sort(key=lambda job: job.request_rows)
        self._is_turn_of_smallest = order[0] is self.waiting[0]
        batch, budget = order[:1], self._max_tokens - len(order[0].rows)
        for job in order[1:]:
            budget -= len(job.rows)
            is_alike = job.adapter is batch[0].adapter
            if budget < 0 or not (is_alike and _can_share_batch(batch[0].input, job.input)):
                break
            batch.append(job)
        for job in batch:
            self.waiting.remove(job)
            job.started.set()
        return batch

    async def _encode(self, batch: list[EncodeJob]) -> None:
        inputs = [job.input for job in batch]
        destinations = [job.rows for job in batch]
        try:
            with self._timing(batch):
                await self._device.run(self._tower.encode, inputs, destinations, batch[0].adapter)
        except Exception as error:
            await self._device.run(self._tower.check_device)
            if len(batch) == 1:
                self._end(batch[0], _explain(error))
                return
        else:
            self.batches += 1
            self.rows_encoded += sum(map(len, destinations))
            for job in batch:
                self._allocator.remember(job.key, job.rows)
                self._end(job, None)
            return
        # Find the culprit, so that it fails alone. This is outside `except`, since the error's
        # traceback holds the failed batch's memory.
        for job in batch:
            await self._encode([job])

    @contextmanager
    def _timing(self, batch: list[EncodeJob]) -> Iterator[None]:
        """By the tower's own time, since its thread may first be busy with another stage."""
        self._running, before = batch, self._tower.seconds
        try:
            yield
        finally:
            self._running = []
            for work in {work for job in batch for work in job.claims}:
                work.add(self._tower.seconds - before)

    def _end(self, job: EncodeJob, error: TriptychError | None) -> None:
        del self._jobs[job.key]
        job.input = None
        job.outcome.set_result(error)
        self._allocator.release(job.rows)


def _can_share_batch(one: object, other: object) -> bool:
    if isinstance(one, Pixels) and isinstance(other, Pixels):
        return one.encoder is other.encoder and one.encoder.takes_batches
    return not (isinstance(one, Pixels) or isinstance(other, Pixels))


def _explain(error: Exception) -> TriptychError:
    if isinstance(error, ValueError | InvalidRequest):  # the first is how towers refuse a size
        return InvalidRequest(f"cannot encode an image: {error}")
    logger.error("an encode failed", exc_info=error)
    return TriptychError(f"cannot encode an image: {error}")
