"""Finds a request's units in the cache, or room for them in the pool."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from triptych.errors import Overloaded
from triptych.media.loader import ImageLoader
from triptych.media.sources import blaming_image
from triptych.memory.allocator import Allocator
from triptych.protocol.prompts import check_image_tokens
from triptych.rpc.tasks import all_of
from triptych.runner.vision.inputs import TowerInput
from triptych.telemetry.tracing import span
from triptych_encoder.batcher import Batcher, Claim
from triptych_encoder.tiler import ImageUnits, Tiler


class CacheLookup:
    def __init__(
        self, cutter: Tiler, loader: ImageLoader, batcher: Batcher, rows: Allocator
    ) -> None:
        self._cutter = cutter
        self._loader = loader
        self._batcher = batcher
        self._rows = rows

    @asynccontextmanager
    async def claimed(
        self, parts: list[ImageUnits], may_wait: bool
    ) -> AsyncIterator[list[list[Claim]]]:
        """Each part's units, pinned. Those that are not cached are on their way."""
        count = sum(part.rows for part in parts)
        check_image_tokens(count, self._rows.capacity)
        if all([self._cached_keys(part) for part in parts]):  # noqa: C419 (each look-up is a use)
            count = 0
        elif not may_wait and (self._rows.waiting or count > self._rows.free):
            raise Overloaded("the embedding pool is full")
        with ExitStack() as held:

            def claim(key: bytes) -> Claim:
                return held.enter_context(self._batcher.claim(key))

            # Room for everything, before any pin: two requests must not each hold half of what
            # they need. The pixels come after, so that the pool also bounds those in memory.
            async with self._rows.reserve(count) as reserved:
                claims = [list(map(claim, self._cached_keys(part))) for part in parts]
                missing = [index for index, found in enumerate(claims) if not found]
                with span("load images"):
                    cuts = await all_of(
                        self._loader.run(self._cut, at, parts[at]) for at in missing
                    )
                spare = iter(reserved)
                for index, units in zip(missing, cuts, strict=True):
                    self._cutter.note(parts[index], [key for key, _ in units])
                    for key, unit in units:
                        self._batcher.submit(key, unit, spare, parts[index].unit_rows)
                        claims[index].append(claim(key))
                    units.clear()  # the jobs alone hold the pixels now
            yield claims

    def _cached_keys(self, part: ImageUnits) -> list[bytes]:
        """All of the part's, or none."""
        keys = [key for key in self._cutter.known_keys(part) if key and self._batcher.has(key)]
        return keys if len(keys) == len(part.indices) else []

    def _cut(self, index: int, part: ImageUnits) -> list[tuple[bytes, TowerInput]]:
        with blaming_image(index):
            return self._cutter.cut(part)
