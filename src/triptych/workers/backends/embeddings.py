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
    def __init__(self, pool: Pool, redeemer: TicketRedeemer) -> None:
        self.pool = pool
        self._redeemer = redeemer

    def check(self, segments: Sequence[pb.Segment]) -> None:
        rows = total_count(segment.rows for segment in segments)
        check_image_tokens(rows, self.pool.allocator.capacity)
        for segment in segments:
            self._redeemer.check(segment.ticket, segment.rows, self.pool)

    async def wait_for(self, segments: Sequence[pb.Segment]) -> None:
        """Until the encoders have finished them."""
        for segment in segments:
            await self._redeemer.wait_for(segment.ticket)

    @asynccontextmanager
    async def room_for(self, segments: Sequence[pb.Segment]) -> AsyncIterator[list[int]]:
        """Rows for checked segments, end to end. This process's own stay where they are."""
        leases, allocator = self._redeemer.own_leases, self.pool.allocator
        foreign = total_count(each.rows for each in segments if not leases.issued(each.ticket))
        async with allocator.reserve(foreign) as reserved:
            spare, rows = iter(reserved), []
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
        """Bring the segments into their rows. Says how far it has come before each wait."""
        unfilled = iter(rows)
        for segment in segments:
            if segment.ticket.embedding.pending:
                before_waiting(segment.spans[0].start)
                await self._redeemer.wait_for(segment.ticket)
            room = list(islice(unfilled, segment.rows.count))
            if not self._redeemer.own_leases.issued(segment.ticket):
                await self._redeemer.redeem(segment.ticket, segment.rows, self.pool, room)


def needed_after(
    cached_tokens: int, prompt: pb.Prompt, segments: Sequence[pb.Segment]
) -> list[pb.Segment]:
    """What is left of the segments past a cached prefix. It must be all that the prompt needs."""
    needed = []
    for segment in segments:
        if positions := [at for at in positions_of(segment.spans) if at >= cached_tokens]:
            start = segment.rows.start + segment.rows.count - len(positions)
            rows = pb.Range(start=start, count=len(positions))
            needed.append(pb.Segment(ticket=segment.ticket, rows=rows, spans=ranges_of(positions)))
    placeholders = positions_of(span for image in prompt.images for span in image.spans)
    if sum(at >= cached_tokens for at in placeholders) > total_count(each.rows for each in needed):
        raise CacheMiss(
            f"only {cached_tokens} tokens are cached here, and an image past them has no embeddings"
        )
    return needed
