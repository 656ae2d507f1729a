"""The adapters that a worker holds in host memory. Gateways send them, so it reads no files."""

import asyncio
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import cached_property
from weakref import WeakValueDictionary

import torch
from cachetools import LRUCache

from triptych import v1 as pb
from triptych.errors import CacheMiss, InvalidRequest
from triptych.heap import trim_heap
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_skeleton
from triptych.models.lora import read_lora
from triptych.models.weights.lora import LoraAdapter, LoraFitter
from triptych.protocol.adapter_records import AdapterRecords


class AdapterStore:
    """Adapters by their digests: the most recently used, and any that a request still holds."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        roles: list["pb.Stage.ValueType"],
        capacity: int,
    ) -> None:
        # For a back end that keeps its own copy. It raises `ValueError` for one that it cannot run.
        self.on_arrival: Callable[[LoraAdapter], Awaitable[None]] | None = None
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._roles = roles
        self._alive: WeakValueDictionary[str, LoraAdapter] = WeakValueDictionary()
        self._recent: LRUCache[str, LoraAdapter] = LRUCache(capacity)
        self._records = AdapterRecords()
        self._reading = asyncio.Lock()  # it takes several times a file's size

    @property
    def digests(self) -> list[str]:
        return list(self._alive)

    def find(self, wanted: pb.Adapter) -> LoraAdapter | None:
        """None for the base model."""
        if not wanted.ByteSize():
            return None
        adapter = self._alive.get(wanted.digest)
        if not adapter:
            raise CacheMiss("this worker does not hold the adapter; send it with ReceiveAdapter")
        if adapter.encoder_digest != wanted.encoder_digest:
            raise InvalidRequest("the adapter's encoder_digest is not the one that Prepare gave")
        self._recent[adapter.digest] = adapter
        return adapter

    async def receive(self, pieces: AsyncIterator[pb.ReceiveAdapterRequest]) -> None:
        first = await anext(pieces, pb.ReceiveAdapterRequest())
        with io.BytesIO() as weights:
            weights.write(first.weights)
            async for piece in pieces:
                weights.write(piece.weights)
            async with self._reading:
                adapter = self._alive.get(first.adapter.digest) or await self._add(first, weights)
        self._recent[adapter.digest] = adapter
        await asyncio.to_thread(trim_heap)

    def sync(self, records: Iterable[pb.AdapterRecord]) -> list[pb.AdapterRecord]:
        """Takes a gateway's records, lets go of what they unload, and returns all that is known."""
        before = {each.digest for each in self._records.values()}
        self._records.merge(records)
        for digest in before - {each.digest for each in self._records.values()}:
            self._recent.pop(digest, None)
        return list(self._records.values())

    async def _add(self, first: pb.ReceiveAdapterRequest, weights: io.BytesIO) -> LoraAdapter:
        try:
            adapter = await asyncio.to_thread(self._read, first.config, weights.getvalue())
            if adapter.digest != first.adapter.digest:
                raise ValueError("its files do not have its digest")
            if self.on_arrival:
                await self.on_arrival(adapter)
        except ValueError as error:
            name = first.adapter.name[:200]
            raise InvalidRequest(f"the adapter {name!r} cannot be served: {error}") from None
        self._alive[adapter.digest] = adapter
        return adapter

    def _read(self, config: bytes, weights: bytes) -> LoraAdapter:
        """All of it is checked, and only this worker's part is kept."""
        adapter = self._fitter.fit(read_lora(config, weights))
        if pb.STAGE_ENCODER not in self._roles:
            adapter.encoder, adapter.replaced = {}, {}
        if self._roles == [pb.STAGE_ENCODER]:
            adapter.language = {}
        return adapter

    @cached_property
    def _fitter(self) -> LoraFitter:
        return LoraFitter(load_skeleton(self._checkpoint), self._checkpoint.family, self._dtype)
