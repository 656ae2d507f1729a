"""Finds a request's units in the cache, and reserves embedding rows for those that are not."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from triptych.errors import Overloaded
from triptych.media.loader import ImageLoader
from triptych.media.sources import naming_image_in_errors
from triptych.memory.allocator import Allocator
from triptych.protocol.prompts import check_image_tokens
from triptych.rpc.tasks import all_of
from triptych.runner.vision.inputs import TowerInput
from triptych.telemetry.tracing import span
from triptych_encoder.batcher import Batcher, Claim
from triptych_encoder.tiler import ImageUnits, Tiler


class CacheLookup:
    """The step between a request and the batcher, which queues only what is not cached."""

    def __init__(
        self, tiler: Tiler, loader: ImageLoader, batcher: Batcher, allocator: Allocator
    ) -> None:
        self._tiler = tiler
        self._loader = loader
        self._batcher = batcher
        self._allocator = allocator

    @asynccontextmanager
    async def claimed(
        self, images: list[ImageUnits], may_wait: bool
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
            # of what they need. The pixels come after, so the pool also bounds those in memory.
            async with self._allocator.reserve(needed_rows) as reserved:
                claims = [list(map(claim, self._cached_keys(units))) for units in images]
                missing = [index for index, found in enumerate(claims) if not found]
                with span("load images"):
                    inputs_by_image = await all_of(
                        self._loader.run(self._cut, at, images[at]) for at in missing
                    )
                spare = iter(reserved)
                for index, inputs in zip(missing, inputs_by_image, strict=True):
                    self._tiler.remember_keys(images[index], [key for key, _ in inputs])
                    for key, tower_input in inputs:
                        self._batcher.submit(key, tower_input, spare, images[index].unit_rows)
                        claims[index].append(claim(key))
                    inputs.clear()  # the jobs alone hold the pixels now
            yield claims

    def _cached_keys(self, units: ImageUnits) -> list[bytes]:
        """The keys of the image's units if the batcher has every one of them, or else none."""
        keys = [key for key in self._tiler.known_keys(units) if key and self._batcher.has(key)]
        return keys if len(keys) == len(units.indices) else []

    def _cut(self, index: int, units: ImageUnits) -> list[tuple[bytes, TowerInput]]:
        with naming_image_in_errors(index):
            return self._tiler.cut(units)
