"""Finds a request's units in the cache, and reserves embedding rows for those that are not."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

from torch import Tensor

from triptych.errors import Overloaded
from triptych.media.budgets import PixelShare
from triptych.media.loader import DECODES_AT_ONCE, ImageLoader
from triptych.memory.allocator import Allocator
from triptych.protocol.prompts import check_image_tokens
from triptych.rpc.admission import Reservation
from triptych.rpc.tasks import all_of
from triptych.runner.vision.inputs import Picture, Sound, TowerInput
from triptych.telemetry.tracing import span
from triptych_encoder.backlog import EncoderBacklog, Queue
from triptych_encoder.batcher import Batcher, Claim
from triptych_encoder.clip_cutter import ClipCutter
from triptych_encoder.tiler import ImageUnits, Tiler


class CacheLookup:
    """The step between a request and the batcher, which queues only what is not cached."""

    def __init__(
        self,
        tiler: Tiler,
        clips: ClipCutter,
        loader: ImageLoader,
        batcher: Batcher,
        allocator: Allocator,
        backlog: EncoderBacklog,
    ) -> None:
        self._backlog = backlog
        self._tiler = tiler
        self._clips = clips
        self._loader = loader
        self._batcher = batcher
        self._allocator = allocator

    @asynccontextmanager
    async def claimed(
        self, images: list[ImageUnits], memory: Reservation, may_wait: bool
    ) -> AsyncIterator[list[list[Claim]]]:
        """Yield a claim on each unit of each image. Those not cached have been queued."""
        needed_rows = sum(units.rows for units in images)
        check_image_tokens(needed_rows, self._allocator.capacity)
        # Look up every image, even after a miss, because a look-up counts as a use in the cache.
        cached_keys = [self._cached_keys(units) for units in images]
        if all(cached_keys):
            needed_rows = 0
        elif not may_wait and (self._allocator.waiting or needed_rows > self._allocator.free):
            raise Overloaded("the embedding pool is full")
        with ExitStack() as held:

            def claim(key: bytes) -> Claim:
                return held.enter_context(self._batcher.claim(key))

            # Reserve rows for everything before pinning any: two requests must not each hold half
            # of what they need.
            async with self._reserve(needed_rows) as reserved:
                claims = [list(map(claim, self._cached_keys(units))) for units in images]
                missing = [index for index, found in enumerate(claims) if not found]
                spare = iter(reserved)
                # Or one long document would take all the readers, and all the memory for pixels.
                concurrency = asyncio.Semaphore(DECODES_AT_ONCE)

                async def queue(index: int) -> None:
                    """Each portion goes at once, since the next may be waiting for its memory."""
                    rows_left = images[index].rows
                    for units in self._portions(images[index]):
                        rows_left -= units.rows
                        if keys := self._cached_keys(units):
                            claims[index] += map(claim, keys)
                            continue
                        with self._backlog.waiting(Queue.PIXELS, units.rows + rows_left):
                            async with concurrency:
                                inputs, share = await self._cut(units, memory)
                        for key, tower_input in inputs:
                            self._batcher.submit(
                                key, tower_input, spare, units.unit_rows, units.image.no_store
                            )
                            claims[index].append(claim(key))
                        _keep_until_encoded(share, claims[index][-len(inputs) :])

                with span("load images"):
                    await all_of(map(queue, missing))
            yield claims

    @asynccontextmanager
    async def _reserve(self, count: int) -> AsyncIterator[list[int]]:
        async with AsyncExitStack() as held:
            with self._backlog.waiting(Queue.POOL, count):
                rows = await held.enter_async_context(self._allocator.reserve(count))
            yield rows

    def _portions(self, units: ImageUnits) -> Iterable[ImageUnits]:
        return self._clips.portions(units) if units.image.is_clip else [units]

    def _cutter_for(self, units: ImageUnits) -> Tiler | ClipCutter:
        return self._clips if units.image.is_clip else self._tiler

    def _cached_keys(self, units: ImageUnits) -> list[bytes]:
        """The keys of the image's units if the batcher has every one of them, or else none."""
        known_keys = self._cutter_for(units).known_keys(units)
        keys = [key for key in known_keys if key and self._batcher.has(key)]
        return keys if len(keys) == len(units.indices) else []

    async def _cut(
        self, units: ImageUnits, memory: Reservation
    ) -> tuple[list[tuple[bytes, TowerInput]], PixelShare]:
        """Each unit's key and input, and the share of memory that those take."""
        cutting_bytes = self._cutter_for(units).cutting_bytes(units)
        share = await self._loader.pixel_memory.take(cutting_bytes, memory)
        try:
            with units.image.named_in_errors(), self._backlog.clock.running():
                cut = self._clips.cut if units.image.is_clip else self._cut_image
                inputs = await cut(units)
        except BaseException:
            share.shrink_to(0)
            raise
        share.shrink_to(sum(_tensor_bytes(tower_input) for _, tower_input in inputs))
        return inputs, share

    async def _cut_image(self, units: ImageUnits) -> list[tuple[bytes, TowerInput]]:
        decoder = await self._loader.decoder_for(units.image)
        inputs = await self._loader.run(self._tiler.cut, units, decoder)
        self._tiler.remember_keys(units, [key for key, _ in inputs])
        return inputs


def _tensor_bytes(tower_input: TowerInput) -> int:
    if isinstance(tower_input, Tensor):
        return tower_input.nbytes
    if isinstance(tower_input, Sound):
        tower_input = tower_input.features
    tiles = tower_input.tiles if isinstance(tower_input, Picture) else [tower_input]
    return sum(tensor.nbytes for tile in tiles for tensor in tile.values())


def _keep_until_encoded(share: PixelShare, claims: list[Claim]) -> None:
    """Give the share back when the claims' jobs have ended, which may be after their request."""
    outcomes = {claim.job.outcome for claim in claims if claim.job}
    asyncio.gather(*outcomes).add_done_callback(lambda _: share.shrink_to(0))
