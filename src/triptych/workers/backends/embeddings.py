"""Brings a prompt's embeddings from the encoders."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import islice

from triptych import v1 as pb
from triptych.errors import CacheMiss
from triptych.memory.pool import Pool
from triptych.protocol.prompts import check_image_tokens
from triptych.protocol.ranges import positions_of, ranges_of, total_count
from triptych.transfer.redeemer import TicketRedeemer


class EmbeddingInbox:
    """A prefill worker's embedding pool, and the steps that bring a prompt's segments into it."""

    def __init__(self, pool: Pool, redeemer: TicketRedeemer) -> None:
        self.pool = pool
        self._redeemer = redeemer

    def check(self, segments: Sequence[pb.Segment]) -> None:
        """Refuse segments that cannot fit in the pool, or whose tickets are not acceptable."""
        rows = total_count(segment.rows for segment in segments)
        check_image_tokens(rows, self.pool.allocator.capacity)
        for segment in segments:
            self._redeemer.check(segment.ticket, segment.rows, self.pool)

    async def wait_for(self, segments: Sequence[pb.Segment]) -> None:
        """Wait until the encoders have finished these segments."""
        for segment in segments:
            await self._redeemer.wait_for(segment.ticket)

    @asynccontextmanager
    async def reserve_rows(self, segments: Sequence[pb.Segment]) -> AsyncIterator[list[int]]:
        """Hold an embedding row for each token of the checked segments, in order.

        Segments that this process encoded itself keep the rows that they already have.
        """
        leases = self._redeemer.own_leases
        allocator = self.pool.allocator
        remote = [segment for segment in segments if not leases.issued(segment.ticket)]
        async with allocator.reserve(total_count(each.rows for each in remote)) as reserved:
            spare = iter(reserved)
            rows: list[int] = []
            for segment in segments:
                start, count = segment.rows.start, segment.rows.count
                if leases.issued(segment.ticket):
                    rows += leases.verified(segment.ticket).rows[start : start + count]
                else:
                    rows += islice(spare, count)
            allocator.retain(rows)
            try:
                yield rows
            finally:
                allocator.release(rows)

    async def fill(
        self,
        rows: list[int],
        segments: Sequence[pb.Segment],
        before_waiting: Callable[[int], None] = lambda position: None,
    ) -> None:
        """Bring the segments into their embedding rows.

        Before it waits for an encoder, it calls `before_waiting` with the prompt position that it
        has reached.
        """
        unfilled_rows = iter(rows)
        for segment in segments:
            if segment.ticket.embedding.pending:
                before_waiting(segment.spans[0].start)
                await self._redeemer.wait_for(segment.ticket)
            destination_rows = list(islice(unfilled_rows, segment.rows.count))
            if not self._redeemer.own_leases.issued(segment.ticket):
                await self._redeemer.redeem(
                    segment.ticket, segment.rows, self.pool, destination_rows
                )


def needed_after(
    cached_tokens: int, prompt: pb.Prompt, segments: Sequence[pb.Segment]
) -> list[pb.Segment]:
    """The segments, trimmed to what lies past a cached prefix.

    Raises `CacheMiss` if they leave any later placeholder without an embedding.
    """
    needed = []
    for segment in segments:
        positions = [at for at in positions_of(segment.spans) if at >= cached_tokens]
        if positions:
            start = segment.rows.start + segment.rows.count - len(positions)
            rows = pb.Range(start=start, count=len(positions))
            needed.append(pb.Segment(ticket=segment.ticket, rows=rows, spans=ranges_of(positions)))
    placeholders = positions_of(span for image in prompt.images for span in image.spans)
    uncached_placeholders = sum(at >= cached_tokens for at in placeholders)
    if uncached_placeholders > total_count(each.rows for each in needed):
        raise CacheMiss(
            f"only {cached_tokens} tokens are cached here, and an image past them has no embeddings"
        )
    return needed
