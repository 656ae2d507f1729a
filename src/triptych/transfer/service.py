"""The owner's side of a transfer."""

import asyncio
import time
from collections.abc import AsyncIterator

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.memory.pool import Pool
from triptych.protocol.ranges import positions_of, total_count
from triptych.rpc.interceptor import Context
from triptych.transfer.agent import NixlAgent
from triptych.transfer.leases import Leases

SHORTEST_PREFIX = 16  # so that it matches no other caller's holders


class TransferService(pb.TransferServiceServicer):
    """The gRPC service through which others redeem, renew and release this worker's tickets."""

    def __init__(self, agent: NixlAgent, leases: Leases, scratch: Pool) -> None:
        self._agent = agent
        self._leases = leases
        self._scratch = scratch
        self.writes: dict[tuple[str, str], asyncio.Task[str]] = {}  # by lease and transfer id

    async def Transfer(self, request: pb.TransferRequest, context: Context) -> pb.TransferResponse:
        await self._leases.ready(request.ticket.lease_id)
        lease = self._leases.verified(request.ticket)
        if not request.transfer_id or request.transfer_id in lease.used_transfer_ids:
            raise InvalidRequest("transfer_id is empty, has been used, or has been aborted")
        available = len(lease.rows)
        overruns = any(run.start + run.count > available for run in request.rows)
        if overruns or not 0 < total_count(request.rows) <= available:
            raise InvalidRequest(f"rows must name some of the ticket's {available} rows")
        lease.used_transfer_ids.add(request.transfer_id)
        rows = [lease.rows[at] for at in positions_of(request.rows)]
        key = (lease.ticket.lease_id, request.transfer_id)
        write = self._start_write(key, lease.pool, rows, request.destination)
        transport = await asyncio.shield(write)
        size = len(rows) * lease.pool.row_bytes
        return pb.TransferResponse(written_bytes=size, transport=transport)

    def _start_write(
        self, key: tuple[str, str], pool: Pool, rows: list[int], destination: pb.Destination
    ) -> asyncio.Task[str]:
        """Start a write that pins its source rows until it ends.

        It outlives its call and its lease, because a source that is reused early gives mixed data.
        """

        def unpin(write: asyncio.Task[str]) -> None:
            del self.writes[key]
            pool.allocator.release(rows)

        pool.allocator.retain(rows)
        self.writes[key] = asyncio.create_task(self._agent.write(pool, rows, destination))
        self.writes[key].add_done_callback(unpin)
        return self.writes[key]

    async def Await(self, request: pb.AwaitRequest, context: Context) -> pb.AwaitResponse:
        leases = [await self._leases.ready(lease_id) for lease_id in request.lease_ids]
        return pb.AwaitResponse(work_seconds=max((each.work.seconds for each in leases), default=0))

    async def Confirm(self, request: pb.ConfirmRequest, context: Context) -> pb.ConfirmResponse:
        self._leases.verified(request.ticket)
        return pb.ConfirmResponse()

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        if lease := self._leases.find(request.lease_id):  # without one, no write can begin
            lease.used_transfer_ids.add(request.transfer_id)
        if write := self.writes.get((request.lease_id, request.transfer_id)):
            await asyncio.wait([write])
        return pb.AbortResponse()

    async def Renew(self, request: pb.RenewRequest, context: Context) -> pb.RenewResponse:
        for lease_id in [*self._leases.held_by(request.holder_id), *request.lease_ids]:
            self._leases.renew(lease_id)
        return pb.RenewResponse(ttl_seconds=self._leases.ttl_seconds)

    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        self._leases.release_holder(request.holder_id)
        for lease_id in request.lease_ids:
            self._leases.release(lease_id)
        return pb.ReleaseResponse()

    async def Hold(
        self, request: pb.HoldRequest, context: Context
    ) -> AsyncIterator[pb.HoldResponse]:
        if len(request.holder_prefix) < SHORTEST_PREFIX:
            raise InvalidRequest(f"holder_prefix must have {SHORTEST_PREFIX} characters or more")
        try:
            yield pb.HoldResponse()
            await asyncio.Future()
        finally:
            self._leases.release_holders(request.holder_prefix)

    async def Probe(self, request: pb.ProbeRequest, context: Context) -> pb.ProbeResponse:
        started = time.perf_counter()
        transport = await asyncio.shield(self._agent.write(self._scratch, [0], request.destination))
        return pb.ProbeResponse(
            transport=transport,
            write_seconds=time.perf_counter() - started,
            source=self._agent.destination(self._scratch, []),
        )
