"""How one answer's KV blocks get from prefill to decode."""

import asyncio
import secrets
from typing import Self

from triptych import v1 as pb
from triptych_gateway.fleet.lease_keeper import LeaseKeeper
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.request.attempt import Attempt


class Handoff:
    """What the prefill call and the decode call of one answer share.

    That is a rendezvous, which both are given from the start, or else the ticket that prefill
    answers with. The ticket's lease ends at `release`, or at the latest with the `with` block.
    """

    def __init__(self, attempt: Attempt, source: WorkerClient) -> None:
        self.source = source
        self.prefilled = asyncio.Event()
        self.rendezvous: pb.Rendezvous | None = None
        self.ticket: pb.Ticket | None = None
        self.holder_id = ""
        self._keeper = LeaseKeeper(attempt.request.tasks)
        if attempt.meets_at_rendezvous:
            own = source.capabilities.rendezvous
            self.rendezvous = pb.Rendezvous(host=own.host, port=own.port, room=secrets.randbits(63))
        else:
            self.holder_id = self._keeper.hold_at(source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def to_message(self) -> pb.KvHandoff:
        return pb.KvHandoff(ticket=self.ticket, rendezvous=self.rendezvous)

    def release(self) -> None:
        self._keeper.release()
