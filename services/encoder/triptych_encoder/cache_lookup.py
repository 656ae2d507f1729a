"""Finds a request's units in the cache, and reserves embedding rows for those that are not."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial

from cachetools import LRUCache
from torch import Tensor

from triptych.errors import Overloaded
from triptych.media.budgets import PixelShare
from triptych.media.sources import naming_in_errors
from triptych.memory.pool import Pool
from triptych.multimodal.item import TowerInput, Units
from triptych.multimodal.processor import DECODES_AT_ONCE
from triptych.protocol.prompts import check_image_tokens
from triptych.rpc.admission import Reservation
from triptych.rpc.tasks import all_of
from triptych.telemetry.requests import current_request
from triptych.telemetry.tracing import span
from triptych_encoder.backlog import EncoderBacklog, Queue
from triptych_encoder.batcher import Batcher, Claim
from triptych_encoder.store import EmbeddingStore

REMEMBERED_TILES = 10_000


class CacheLookup:
    """The step between a request and the batcher, which queues only what is not cached."""

    def __init__(
        self, batcher: Batcher, pool: Pool, store: EmbeddingStore | None, backlog: EncoderBacklog
    ) -> None:
        self.store_hits = 0
        self._backlog = backlog
        self._batcher = batcher
        self._allocator = pool.allocator
        self._row_width = sum(map(math.prod, pool.row_shapes.values()))
        self._store = store
        # The keys that followed from an item's pixels, so that it need not be decoded again.
        self._learnt_keys: LRUCache[tuple[bytes, int], bytes] = LRUCache(REMEMBERED_TILES)

    @asynccontextmanager
    async def claimed(
        self, images: list[Units], memory: Reservation, may_wait: bool
    ) -> AsyncIterator[list[list[Claim]]]:
        """Yield a claim on each unit of each image. Those not cached have been queued."""
        needed_rows = request_rows = sum(units.rows for units in images)
        check_image_tokens(needed_rows, self._allocator.capacity)
        # Look up every image, even after a miss, because a look-up counts as a use in the cache.
        cached_keys = [self._cached_keys(units) for units in images]
        if all(cached_keys):
            needed_rows = 0
        elif not may_wait and (self._allocator.waiting or needed_rows > self._allocator.free):
            raise Overloaded("the embedding pool is full")
        with ExitStack() as held:

            def claim(key: bytes) -> Claim:
                return held.enter_context(self._batcher.claim(key, request_rows))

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
                    for units in images[index].item.processor.portions(images[index]):
                        rows_left -= units.rows
                        if keys := self._cached_keys(units):
                            claims[index] += map(claim, keys)
                            continue
                        with self._backlog.waiting(Queue.PIXELS, units.rows + rows_left):
                            async with concurrency:
                                inputs, share = await self._decode(units, memory)
                        for key, tower_input in inputs:
                            self._batcher.submit(key, tower_input, spare, units)
                            claims[index].append(claim(key))
                        _keep_until_encoded(share, claims[index][-len(inputs) :])

                with span("load images"):
                    await all_of(map(queue, missing))
            yield claims

    @asynccontextmanager
    async def _reserve(self, count: int) -> AsyncIterator[list[int]]:
        async with AsyncExitStack() as held:
            with self._backlog.waiting(Queue.POOL, count), span("queue"):
                rows = await held.enter_async_context(self._allocator.reserve(count))
            yield rows

    def _cached_keys(self, units: Units) -> list[bytes]:
        """The units' keys if the batcher has every one of them, or else none."""
        learnt = (self._learnt_keys.get((units.key, index)) for index in units.indices)
        known = units.item.processor.known_keys(units) or learnt
        keys = [key for key in known if key and self._batcher.has(key)]
        return keys if len(keys) == len(units.indices) else []

    async def _decode(
        self, units: Units, memory: Reservation
    ) -> tuple[list[tuple[bytes, TowerInput]], PixelShare]:
        """Each unit's key and input, and the share of memory that those take."""
        processor = units.item.processor
        share = await processor.context.pixel_memory.take(processor.memory_bytes(units), memory)
        try:
            with (
                naming_in_errors(units.item.name),
                self._backlog.clock.running(),
                current_request().work.running(),
            ):
                inputs = await processor.pixels(units, partial(self._read_store, units.unit_rows))
        except BaseException:
            share.shrink_to(0)
            raise
        share.shrink_to(sum(tower_input.nbytes for _, tower_input in inputs))
        if not processor.known_keys(units):
            for index, (key, _) in zip(units.indices, inputs, strict=True):
                self._learnt_keys[units.key, index] = key
        return inputs, share

    def _read_store(self, rows: int, key: bytes) -> Tensor | None:
        stored = self._store.read(key, (rows, self._row_width)) if self._store else None
        self.store_hits += stored is not None
        return stored


def _keep_until_encoded(share: PixelShare, claims: list[Claim]) -> None:
    """Give the share back when the claims' jobs have ended, which may be after their request."""
    outcomes = {claim.job.outcome for claim in claims if claim.job}
    asyncio.gather(*outcomes).add_done_callback(lambda _: share.shrink_to(0))
