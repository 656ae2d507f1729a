"""Every call that the gateway makes to a worker on a request's behalf."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

from triptych import v1 as pb
from triptych.errors import CacheMiss
from triptych.multimodal.item import MediaItem
from triptych.multimodal.messages import add_items
from triptych.multimodal.processor import MediaProcessor
from triptych.protocol.pieces import PIECE_BYTES, in_pieces
from triptych.rpc.calls import calling
from triptych.rpc.security import Metadata
from triptych_gateway.fleet.adapter_files import ServedAdapter
from triptych_gateway.fleet.replica import Replica
from triptych_gateway.fleet.session import Session


@dataclass(frozen=True)
class WorkerClient:
    """A replica, for the length of one of its sessions.

    Once that session has ended every call fails, even if the worker is back: the tickets and
    leases that a request holds there are gone.
    """

    replica: Replica
    session: Session
    adapter: ServedAdapter | None = None  # which it is sent before any work, unless it holds it

    @classmethod
    def of(cls, replica: Replica, adapter: ServedAdapter | None = None) -> Self:
        return cls(replica, replica.session, adapter)

    @property
    def capabilities(self) -> pb.Capabilities:
        return self.replica.info.capabilities

    async def count_cached(self, prompt: pb.Prompt) -> int:
        """How many of the prompt's first tokens the worker has in its prefix cache."""
        if len(prompt.token_ids) <= self.capabilities.block_size_tokens:
            return 0
        async with self._call(is_load=False) as metadata:
            stub = pb.WorkerServiceStub(self.replica.channel)
            reply = await stub.MatchPrefix(pb.MatchPrefixRequest(prompt=prompt), metadata=metadata)
        return reply.cached_tokens

    async def encode(
        self, request: pb.EncodeRequest, files: list[MediaProcessor]
    ) -> Sequence[pb.EncodedImage]:
        async with self._call() as metadata:
            stub = pb.EncoderServiceStub(self.replica.channel)
            contents = (each.data_to_send() for each in files)
            if sum(each.file_bytes for each in files) > PIECE_BYTES:
                pieces = in_pieces(request, contents)
                return (await stub.EncodeInPieces(pieces, metadata=metadata)).images
            request.files.extend(contents)
            return (await stub.Encode(request, metadata=metadata)).images

    async def wait_for_embeddings(self, lease_ids: list[str]) -> float:
        """Returns the seconds of work that they took."""
        async with self._call() as metadata:
            stub = pb.TransferServiceStub(self.replica.channel)
            reply = await stub.Await(pb.AwaitRequest(lease_ids=lease_ids), metadata=metadata)
        return reply.work_seconds

    async def export(self, item: MediaItem, caller: str) -> bytes:
        add_items(encode := pb.EncodeRequest(), [item])
        request = pb.ExportRequest(
            image=encode.images[0],
            files=[item.processor.data_to_send()],
            adapter=self.adapter.message if self.adapter else None,
            caller=caller,
        )
        async with self._call() as metadata:
            stub = pb.EncoderServiceStub(self.replica.channel)
            reply = await stub.Export(request, metadata=metadata)
        return reply.safetensors

    async def prefill(self, request: pb.PrefillRequest) -> pb.PrefillResponse:
        async with self._call() as metadata:
            stub = pb.PrefillServiceStub(self.replica.channel)
            return await stub.Prefill(request, metadata=metadata)

    async def pool(self, request: pb.PoolRequest) -> pb.PoolResponse:
        async with self._call() as metadata:
            return await pb.PrefillServiceStub(self.replica.channel).Pool(
                request, metadata=metadata
            )

    @asynccontextmanager
    async def decode(
        self, request: pb.DecodeRequest
    ) -> AsyncIterator[AsyncIterator[pb.DecodeResponse]]:
        """Yields the call's responses. Leaving the block stops the worker."""
        async with self._call() as metadata:
            call = pb.DecodeServiceStub(self.replica.channel).Decode(request, metadata=metadata)
            try:
                yield aiter(call)
            finally:
                call.cancel()

    async def renew(self, holder_id: str) -> None:
        async with self._call(is_load=False) as metadata:
            stub = pb.TransferServiceStub(self.replica.channel)
            await stub.Renew(pb.RenewRequest(holder_id=holder_id), metadata=metadata)

    async def release(self, holder_id: str) -> None:
        async with self._call(is_load=False) as metadata:
            stub = pb.TransferServiceStub(self.replica.channel)
            await stub.Release(pb.ReleaseRequest(holder_id=holder_id), metadata=metadata)

    async def clear_cache(self) -> None:
        async with self._call(is_load=False) as metadata:
            stub = pb.WorkerServiceStub(self.replica.channel)
            await stub.ClearCache(pb.ClearCacheRequest(), metadata=metadata)

    async def check_adapter(self) -> None:
        """Raises `InvalidRequest` if the adapter does not fit the worker's model."""
        async with self._call():
            pass

    async def sync_adapters(
        self, records: Iterable[pb.AdapterRecord], seconds: float
    ) -> Sequence[pb.AdapterRecord]:
        request = pb.SyncAdaptersRequest(records=records)
        async with self._call(is_load=False) as metadata:
            stub = pb.WorkerServiceStub(self.replica.channel)
            return (await stub.SyncAdapters(request, timeout=seconds, metadata=metadata)).records

    async def measure_link(self, source: Replica, seconds: float) -> pb.MeasureLinkResponse:
        request = pb.MeasureLinkRequest(source_address=source.info.owner.address)
        async with self._call(is_load=False) as metadata:
            stub = pb.WorkerServiceStub(self.replica.channel)
            return await stub.MeasureLink(request, timeout=seconds, metadata=metadata)

    @asynccontextmanager
    async def _call(self, is_load: bool = True) -> AsyncIterator[Metadata]:
        """Yields the call's metadata. Routing counts only the calls that keep a worker busy."""
        replica = self.replica
        replica.active_calls += is_load
        if is_load:
            replica.mark_chosen()
        try:
            async with self.session.cancel_if_lost():
                with calling(str(replica), replica.address):
                    if is_load and self.adapter:
                        await self._send_if_lacking(self.adapter)
                    yield replica.dialer.metadata()
        except CacheMiss:  # it may have let the adapter go
            self.session.adapters.discard(self.adapter.message.digest if self.adapter else "")
            raise
        finally:
            replica.active_calls -= is_load

    async def _send_if_lacking(self, adapter: ServedAdapter) -> None:
        digest, session = adapter.message.digest, self.session
        async with session.sending[digest]:
            if digest not in session.adapters:
                stub = pb.WorkerServiceStub(self.replica.channel)
                await stub.ReceiveAdapter(adapter.pieces(), metadata=self.replica.dialer.metadata())
                session.adapters.add(digest)
