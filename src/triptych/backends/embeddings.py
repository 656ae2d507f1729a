"""Brings a prompt's embeddings from the encoders."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import islice

from triptych import v1 as pb
from triptych.memory.pool import Pool
from triptych.prompts import check_image_tokens
from triptych.ranges import total_count
from triptych.transfer.redeemer import Redeemer


class EmbeddingInbox:
    def __init__(self, pool: Pool, redeemer: Redeemer) -> None:
        self.pool = pool
        self._redeemer = redeemer

    def check(self, segments: Sequence[pb.Segment]) -> None:
        rows = total_count(segment.rows for segment in segments)
        check_image_tokens(rows, self.pool.allocator.capacity)
        for segment in segments:
            self._redeemer.check(segment.ticket, segment.rows, self.pool)

    @asynccontextmanager
    async def receive(self, segments: Sequence[pb.Segment]) -> AsyncIterator[list[int]]:
        """The pool's rows that hold checked segments, end to end."""
        count = total_count(segment.rows for segment in segments)
        async with self.pool.allocator.reserve(count) as rows:
            unfilled = iter(rows)
            for segment in segments:
                room = list(islice(unfilled, segment.rows.count))
                await self._redeemer.redeem(segment.ticket, segment.rows, self.pool, room)
            yield rows
