"""Keeps rows in place for as long as a ticket may be redeemed."""

import asyncio
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from triptych import v1 as pb
from triptych.errors import InvalidRequest, NotFound, TriptychError
from triptych.memory.pool import Pool
from triptych.protocol.ranges import ranges_of
from triptych.telemetry.requests import current_request
from triptych.telemetry.work import WorkClock
from triptych.transfer.tensor_specs import tensor_specs

# Resolves when pending rows have been written: to None, or to the reason why they never will be.
Outcome = asyncio.Future[TriptychError | None]


@dataclass
class Lease:
    """The owner's record of one ticket, which pins its rows until it is released or expires."""

    ticket: pb.Ticket
    pool: Pool
    rows: list[int]
    holder_id: str
    expiry: asyncio.TimerHandle
    outcome: Outcome | None  # for rows that are still to be written
    work: WorkClock = field(default_factory=lambda: current_request().work)  # of its issuer
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    used_transfer_ids: set[str] = field(default_factory=set)


class Leases:
    """The table of a worker's live leases, by lease id and by holder."""

    def __init__(
        self,
        owner: pb.Owner,
        fingerprint: str,
        ttl_seconds: float,
        readable: bool = False,
        whole_weights_digest: str = "",
    ) -> None:
        self._readable = readable
        self.ttl_seconds = ttl_seconds
        self._owner = owner
        self.fingerprint = fingerprint
        self.whole_weights_digest = whole_weights_digest
        self._leases: dict[str, Lease] = {}
        self._by_holder: defaultdict[str, set[str]] = defaultdict(set)
        self._departed_holders: set[str] = set()

    def __len__(self) -> int:
        return len(self._leases)

    def count_in(self, pool: Pool) -> int:
        return sum(lease.pool is pool for lease in self._leases.values())

    def issue(
        self,
        pool: Pool,
        rows: list[int],
        content: pb.EmbeddingContent | pb.KvContent,
        holder_id: str,
        outcome: Outcome | None = None,
    ) -> pb.Ticket:
        """Pin the rows under a new lease, and return its ticket."""
        if holder_id in self._departed_holders:
            raise NotFound(f"holder {holder_id} has been released; use a new holder_id")
        ticket = pb.Ticket(
            owner=self._owner,
            lease_id=secrets.token_hex(16),
            model_fingerprint=self.fingerprint,
            whole_weights_digest=self.whole_weights_digest,
            tensors=tensor_specs(pool, len(rows)),
            embedding=content if isinstance(content, pb.EmbeddingContent) else None,
            kv=content if isinstance(content, pb.KvContent) else None,
        )
        if self._readable:
            ticket.source.MergeFrom(
                pb.ReadSource(pool_address=pool.address_of(0), rows=ranges_of(rows))
            )
        pool.allocator.retain(rows)
        expiry = self._expire_later(ticket.lease_id)
        self._leases[ticket.lease_id] = Lease(ticket, pool, list(rows), holder_id, expiry, outcome)
        self._by_holder[holder_id].add(ticket.lease_id)
        return ticket

    def issued(self, ticket: pb.Ticket) -> bool:
        """Whether the ticket names this process as its owner."""
        return ticket.owner == self._owner

    def verified(self, ticket: pb.Ticket) -> Lease:
        """The ticket's lease, provided that the ticket is exactly the one that was issued."""
        lease = self.get(ticket.lease_id)
        if ticket != lease.ticket:
            raise InvalidRequest("the ticket differs from the one that was issued")
        return lease

    def find(self, lease_id: str) -> Lease | None:
        return self._leases.get(lease_id)

    def get(self, lease_id: str) -> Lease:
        if lease := self.find(lease_id):
            return lease
        raise NotFound(
            f"the ticket is stale: its lease was released, expired after {self.ttl_seconds:g} s "
            "(--lease-ttl-seconds), or belonged to a worker that has restarted"
        )

    async def ready(self, lease_id: str) -> Lease:
        """Wait until the lease's rows have been written, and return it."""
        lease = self.get(lease_id)
        if outcome := lease.outcome:
            ends: list[asyncio.Future[Any]] = [outcome, lease.ended]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if outcome.done() and (error := outcome.result()):
                raise TriptychError.with_code(error.code, str(error))
        return self.get(lease_id)

    def held_by(self, holder_id: str) -> list[str]:
        return list(self._by_holder.get(holder_id, ())) if holder_id else []

    def renew(self, lease_id: str) -> None:
        lease = self.get(lease_id)
        lease.expiry.cancel()
        lease.expiry = self._expire_later(lease_id)

    def release(self, lease_id: str) -> None:
        if lease := self._leases.pop(lease_id, None):
            lease.expiry.cancel()
            lease.ended.set_result(None)
            lease.pool.allocator.release(lease.rows)
            self._by_holder[lease.holder_id].remove(lease_id)
            if not self._by_holder[lease.holder_id]:
                del self._by_holder[lease.holder_id]

    def release_holder(self, holder_id: str) -> None:
        if held := self.held_by(holder_id):
            for lease_id in held:
                self.release(lease_id)
        elif holder_id:
            # The release may have overtaken the call that is about to issue its leases.
            self._departed_holders.add(holder_id)
            loop = asyncio.get_running_loop()
            loop.call_later(self.ttl_seconds, self._departed_holders.discard, holder_id)

    def release_holders(self, prefix: str) -> None:
        """Release the leases of every holder whose id begins with `prefix`."""
        for holder_id in [each for each in self._by_holder if each.startswith(prefix)]:
            self.release_holder(holder_id)

    def _expire_later(self, lease_id: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.ttl_seconds, self.release, lease_id)
