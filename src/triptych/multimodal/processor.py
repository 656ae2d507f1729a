"""The one interface through which every kind of file becomes a tower's inputs."""

from __future__ import annotations

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from triptych import v1 as pb
from triptych.media.budgets import PixelMemory
from triptych.media.sandbox.pool import ReaderFile, ReaderPool
from triptych.media.sources import Attachment
from triptych.models.family import Family
from triptych.multimodal.item import MediaFile, MediaItem, TowerInput, Units
from triptych.rpc.admission import Reservation
from triptych.settings import MediaSettings

if TYPE_CHECKING:
    from torch import Tensor

Result = TypeVar("Result")
# Gives a unit's embeddings by its key, if the embedding store has them. Call it on a thread.
ReadStore: TypeAlias = "Callable[[bytes], Tensor | None]"

DECODES_AT_ONCE = min(8, os.cpu_count() or 1)  # of one request


class MediaContext:
    """What all of a service's processors share. Only an encoder has a `model`."""

    def __init__(
        self,
        family: Family,
        settings: MediaSettings,
        model: pb.ModelIdentity | None,
        has_store: bool,
    ) -> None:
        self.family = family
        self.settings = settings
        self.model = model
        self.has_store = has_store
        self.pixel_memory = PixelMemory(settings)
        self.readers = ReaderPool(settings.media_timeout_seconds)
        # Threads of its own, so that text never queues behind images.
        self._threads = ThreadPoolExecutor(DECODES_AT_ONCE, "images")

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function on the threads that are kept for image work.

        If cancelled, it waits for a call that has begun, whose memory must stay counted.
        """
        call = self._threads.submit(function, *arguments)
        try:
            return await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            call.cancel()
            while not call.done():
                with suppress(asyncio.CancelledError, Exception):
                    await asyncio.wrap_future(call)
            raise
        finally:
            del call  # it holds the error, which holds this frame


class MediaProcessor(ABC):
    """One file's way to its embeddings. A gateway measures it; an encoder goes on to pixels."""

    reader_class = ""  # as `ReaderFile` takes it, if the file is read in a child process

    def __init__(self, context: MediaContext, file: MediaFile, data: bytes) -> None:
        self.context = context
        self.file = file
        self.file_bytes = len(data)
        self.data = data

    @cached_property
    def data(self) -> bytes:
        """From its message, after it has been put away."""
        return cast(Attachment, self.file.source).data

    @cached_property
    def reader(self) -> ReaderFile:
        return ReaderFile(self.context.readers, self.reader_class, self.data)

    def put_away(self) -> None:
        """Hold no copy of the file that its message has too. A later use makes one again."""
        if reader := vars(self).pop("reader", None):
            reader.close()
        if not isinstance(self.file.source, bytes) and self.file.source.HasField("data"):
            vars(self).pop("data", None)

    def data_to_send(self) -> bytes:
        """The file, of which only the caller then holds a copy."""
        data = self.data
        self.put_away()
        return data

    @abstractmethod
    async def measure(self, memory: Reservation) -> list[MediaItem]:
        """The file's items, with their placeholders. It needs no torch, and checks the limits."""

    async def verify(self, item: MediaItem, memory: Reservation) -> None:  # noqa: B027
        """Find what damage it quickly can, for a caller that will not have an encoder do so."""

    def known_keys(self, units: Units) -> list[bytes] | None:
        """The units' cache keys, unless those follow from their pixels."""
        return [units.key]

    def portions(self, units: Units) -> Iterator[Units]:
        """Split the units into those that are decoded together."""
        yield units

    @abstractmethod
    def memory_bytes(self, units: Units) -> int:
        """The most memory that `pixels` takes for a portion."""

    @abstractmethod
    async def pixels(self, units: Units, read_store: ReadStore) -> list[tuple[bytes, TowerInput]]:
        """Each unit's cache key, and its input: its stored embeddings, if there are any."""

    def _store_key(self, key: bytes) -> bytes | None:
        return None if self.file.no_store else key
