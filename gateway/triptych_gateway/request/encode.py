"""The encode stage: gets tickets for a request's images, from as many encoders as can help."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Self

from triptych import v1 as pb
from triptych.errors import Overloaded
from triptych.multimodal.messages import add_items
from triptych.multimodal.processor import MediaProcessor
from triptych.rpc.tasks import all_of, first_of
from triptych_gateway.fleet.lease_keeper import LeaseKeeper
from triptych_gateway.fleet.session import cancel_if_any_lost
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.request.attempt import Attempt
from triptych_gateway.routing.affinity import TilesByImage


class Encoding:
    """One attempt's embeddings, which stay on their encoders until prefill has read them.

    The tickets come before the encoders have finished, so prefill starts while they work. The
    leases end when no answer needs a prefill any more, or at the latest with the `with` block.
    """

    def __init__(self, attempt: Attempt, prefill: WorkerClient, image_indices: list[int]) -> None:
        self.has_tickets = asyncio.Event()
        self._was_read = asyncio.Event()  # by the first answer's prefill
        self._attempt = attempt
        self._prefill = prefill
        self._image_indices = image_indices
        self._images = [pb.EncodedImage() for _ in attempt.prompt.images]
        self._pending_leases: dict[WorkerClient, list[str]] = {}
        self._reads_left = len(attempt.answers)
        self._leases = ExitStack()
        self._work_seconds = 0.0  # of the encoder that had the most

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._leases.close()

    async def run(self) -> None:
        """Gets the tickets, and then waits for the encoders so as to time them and see errors."""
        if not self._image_indices:
            self.has_tickets.set()
            return
        with self._attempt.stats.stage("encode") as report_work:
            await self._request_tickets()
            self.has_tickets.set()
            await first_of([self._wait_for_encoders(), self._was_read.wait()])
            report_work(self._work_seconds)

    @asynccontextmanager
    async def read(self) -> AsyncIterator[list[pb.EncodedImage]]:
        """Yields the tickets for one answer's prefill, which fails if an encoder is lost."""
        async with cancel_if_any_lost(encoder.session for encoder in self._pending_leases):
            yield self._images
        self._was_read.set()
        self._count_read()

    def forgo_read(self) -> None:
        """Says that one answer needs no prefill."""
        self._count_read()

    def _count_read(self) -> None:
        self._reads_left -= 1
        if not self._reads_left:
            self._leases.close()

    async def _request_tickets(self) -> None:
        loaded = self._attempt.request.prepared.images
        images = {index: loaded[index] for index in self._image_indices}
        shares = self._attempt.placement.choose_encoders(images, self._prefill)
        try:
            await self._call_encoders(shares)
        except Overloaded:
            if len(shares) == 1:
                raise
            # Holding one encoder's pool while waiting for another's could deadlock them.
            self._leases.close()
            least_busy = min(shares, key=lambda encoder: encoder.replica.load)
            await self._call_encoders({least_busy: {index: [] for index in images}})

    async def _call_encoders(self, shares: dict[WorkerClient, TilesByImage]) -> None:
        keeper = self._leases.enter_context(LeaseKeeper(self._attempt.request.tasks))
        replies = await all_of(
            encoder.encode(*self._request(tiles, keeper.hold_at(encoder), len(shares) > 1))
            for encoder, tiles in shares.items()
        )
        for (encoder, tiles), reply in zip(shares.items(), replies, strict=True):
            for index, share in zip(tiles, reply, strict=True):
                self._work_seconds = max(self._work_seconds, share.work_seconds)
                self._images[index].segments.extend(share.segments)
            tickets = [segment.ticket for share in reply for segment in share.segments]
            self._pending_leases[encoder] = [
                ticket.lease_id for ticket in tickets if ticket.embedding.pending
            ]
        for image in self._images:
            image.segments.sort(key=lambda segment: segment.spans[0].start)

    def _request(
        self, tiles: TilesByImage, holder_id: str, is_spread: bool
    ) -> tuple[pb.EncodeRequest, list[MediaProcessor]]:
        attempt = self._attempt
        request = pb.EncodeRequest(
            request_id=attempt.stats.request_id,
            holder_id=holder_id,
            layouts=[attempt.prompt.images[index] for index in tiles],
            tiles=[pb.TileSelection(indices=indices) for indices in tiles.values()],
            cache_salt=attempt.prompt.cache_salt,
            adapter=attempt.prompt.adapter,
            caller=attempt.prompt.caller,
            # At a rendezvous, decode would hold its blocks through the whole encode.
            defer=not attempt.meets_at_rendezvous,
            fail_if_full=is_spread,
        )
        items = attempt.request.prepared.images
        return request, add_items(request, (items[index] for index in tiles))

    async def _wait_for_encoders(self) -> None:
        seconds = await all_of(
            encoder.wait_for_embeddings(lease_ids)
            for encoder, lease_ids in self._pending_leases.items()
            if lease_ids
        )
        self._work_seconds = max([self._work_seconds, *seconds])
