"""Gathers the pictures of all requests into batches."""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field

from triptych.errors import InvalidRequest, TriptychError
from triptych.memory.allocator import Allocator
from triptych.serving.device import Device
from triptych.telemetry.tracing import span
from triptych_encoder.tower import Picture, Precomputed, Tower

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Entry:
    picture: Picture
    done: asyncio.Future[None]  # cancelled when its request has gone
    started: asyncio.Event = field(default_factory=asyncio.Event)


class Batcher:
    """Never waits to fill a batch: whatever queued during one batch makes up the next."""

    def __init__(self, tower: Tower, rows: Allocator, device: Device, max_tokens: int) -> None:
        self.batches = 0
        self.tiles_encoded = 0
        self.waiting: deque[Entry] = deque()
        self._tower = tower
        self._rows = rows
        self._device = device
        self._max_tokens = max_tokens
        self._work = asyncio.Event()

    async def encode(self, images: list[Picture | Precomputed]) -> None:
        for image in images:
            if isinstance(image, Precomputed):
                # The device's one thread orders this before any later use of the rows.
                await self._device.run(self._tower.store, image)
        if not (pictures := [image for image in images if isinstance(image, Picture)]):
            return
        entries = [Entry(picture, asyncio.Future()) for picture in pictures]
        self.waiting += entries
        self._work.set()
        try:
            with span("queue"):
                await entries[0].started.wait()
            with span("run encoder", {"triptych.tiles": sum(each.tiles for each in pictures)}):
                await asyncio.gather(*(entry.done for entry in entries))
        finally:
            for entry in entries:
                entry.done.cancel()
                if entry in self.waiting:
                    self.waiting.remove(entry)

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            while self.waiting:
                await self._encode(self._next_batch())

    def _next_batch(self) -> list[Entry]:
        batch = [self.waiting.popleft()]
        budget = self._max_tokens - len(batch[0].picture.rows)
        while self.waiting and self.waiting[0].picture.low_detail == batch[0].picture.low_detail:
            if (budget := budget - len(self.waiting[0].picture.rows)) < 0:
                break
            batch.append(self.waiting.popleft())
        return batch

    async def _encode(self, entries: list[Entry]) -> None:
        if not (batch := [entry for entry in entries if not entry.done.done()]):
            return
        for entry in batch:
            entry.started.set()
        try:
            await self._run_tower([entry.picture for entry in batch])
        except Exception as error:
            await self._device.run(self._tower.check_device)
            if len(batch) > 1:  # find the culprit, so that it fails alone
                for entry in batch:
                    await self._encode([entry])
            elif not batch[0].done.done():
                batch[0].done.set_exception(_explain(error, batch[0].picture))
            return
        for entry in batch:
            if not entry.done.done():
                entry.done.set_result(None)

    async def _run_tower(self, pictures: list[Picture]) -> None:
        # A request may leave meanwhile, and its rows must not be reused under the tower.
        rows = [row for picture in pictures for row in picture.rows]
        self._rows.retain(rows)
        try:
            await self._device.run(self._tower.encode, pictures)
        finally:
            self._rows.release(rows)
        self.batches += 1
        self.tiles_encoded += sum(picture.tiles for picture in pictures)


def _explain(error: Exception, picture: Picture) -> TriptychError:
    message = f"cannot encode {picture.pixels.width} x {picture.pixels.height} pixels: {error}"
    if isinstance(error, ValueError):  # how processors refuse a size
        return InvalidRequest(message)
    logger.error("an encode failed", exc_info=error)
    return TriptychError(message)
