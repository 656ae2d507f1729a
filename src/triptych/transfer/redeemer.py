"""The consumer's side of a transfer."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress

import grpc

from triptych import v1 as pb
from triptych.errors import InvalidRequest, Mismatch, Unavailable
from triptych.memory.pool import Pool
from triptych.serving.addresses import check_allowed, split_address
from triptych.serving.calls import calling
from triptych.serving.dialer import Dialer
from triptych.serving.tasks import Tasks
from triptych.telemetry.metrics import WorkerMetrics
from triptych.telemetry.tracing import span
from triptych.transfer.agent import Agent
from triptych.transfer.tensors import tensor_specs, ticket_rows

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 8
RECONNECT_SECONDS = 1.5
TRANSFER_TIMEOUT_SECONDS = 60
ABORT_TIMEOUT_SECONDS = 10
# A dead owner's last bytes may still be in our socket buffers.
SETTLE_SECONDS = 1
PROBES = 4  # the first also connects and touches the pages


class Redeemer:
    def __init__(
        self,
        agent: Agent,
        fingerprint: str,
        allowed_peers: list[str],
        dialer: Dialer,
        tasks: Tasks,
        metrics: WorkerMetrics,
    ) -> None:
        self.rows_received = 0
        self._agent = agent
        self._fingerprint = fingerprint
        self._allowed_peers = allowed_peers
        self._dialer = dialer
        self._tasks = tasks
        self._metrics = metrics
        self._warned_of: set[str] = set()
        self._channels: dict[str, grpc.aio.Channel] = {}

    def check(self, ticket: pb.Ticket, rows: pb.Range, pool: Pool) -> None:
        """Refuse a ticket before any room is reserved for it."""
        check_allowed(ticket.owner.address, self._allowed_peers)
        if ticket.model_fingerprint != self._fingerprint:
            raise Mismatch(
                f"the ticket comes from model {ticket.model_fingerprint}, but this worker runs "
                f"{self._fingerprint}: the configuration, weights or dtype differ"
            )
        available = ticket_rows(ticket)
        if list(ticket.tensors) != tensor_specs(pool, available):
            raise Mismatch(f"the ticket's tensors do not fit this worker's {pool.name} pool")
        if not rows.count or rows.start + rows.count > available:
            raise InvalidRequest(f"rows must name some of the ticket's {available} rows")

    async def redeem(self, ticket: pb.Ticket, rows: pb.Range, pool: Pool, room: list[int]) -> None:
        """Have a checked ticket's rows written into `room`, which the caller holds."""
        request = pb.TransferRequest(
            ticket=ticket,
            transfer_id=secrets.token_hex(16),
            rows=[rows],
            destination=self._agent.destination(pool, room),
        )
        await self._connect(ticket.owner.address)
        try:
            await self._transfer(request, pool.name)
        except BaseException:
            # The write may still land, so nobody else gets the room until we know that it cannot.
            pool.allocator.retain(room)
            self._tasks.spawn(self._reclaim(request, pool, list(room)))
            raise
        self.rows_received += len(room)

    async def wait_for(self, ticket: pb.Ticket) -> None:
        """Apart from the transfer, which has a deadline and may strand its room."""
        if ticket.embedding.pending:
            request, address = pb.AwaitRequest(lease_ids=[ticket.lease_id]), ticket.owner.address
            await self._connect(address)
            with span("await embeddings"), calling(f"the encoder {address}"):
                await self._owner(address).Await(request, metadata=self._dialer.metadata())

    async def measure(self, address: str, scratch: Pool) -> pb.MeasureLinkResponse:
        """Time writes from a worker into a pool of one row that nothing else uses."""
        check_allowed(address, self._allowed_peers)
        request = pb.ProbeRequest(destination=self._agent.destination(scratch, [0]))
        probe, metadata = self._owner(address).Probe, self._dialer.metadata()
        with calling(address):
            probes = [await probe(request, metadata=metadata) for _ in range(PROBES)]
        seconds = min(probe.write_seconds for probe in probes)
        return pb.MeasureLinkResponse(
            transport=probes[-1].transport, bytes_per_second=scratch.row_bytes / seconds
        )

    async def _connect(self, address: str) -> None:
        """A request that was never sent strands no room, so retries during an outage cost none."""
        channel, states = self._channel(address), grpc.ChannelConnectivity
        # A channel that has failed says so until it next connects, which it tries each second.
        with suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_SECONDS) as wait:
                while (state := channel.get_state(try_to_connect=True)) != states.READY:
                    if state == states.TRANSIENT_FAILURE:
                        wait.reschedule(asyncio.get_running_loop().time() + RECONNECT_SECONDS)
                    await channel.wait_for_state_change(state)
                return
        raise Unavailable(f"the ticket's owner {address} cannot be reached")

    async def _transfer(self, request: pb.TransferRequest, pool: str) -> None:
        address, started = request.ticket.owner.address, time.perf_counter()
        with span(f"transfer {pool}", {"triptych.transfer.source": address}) as current:
            with calling(f"the ticket's owner {address}"):
                done = await self._owner(address).Transfer(
                    request, timeout=TRANSFER_TIMEOUT_SECONDS, metadata=self._dialer.metadata()
                )
            current.set_attribute("triptych.transfer.bytes", done.written_bytes)
            current.set_attribute("triptych.transfer.transport", done.transport)
        seconds = time.perf_counter() - started
        self._metrics.count_transfer(pool, done.transport, done.written_bytes, seconds)
        if "tcp" in done.transport and address not in self._warned_of:
            self._warned_of.add(address)
            logger.warning("tensors from %s come over TCP; see `triptych doctor`", address)

    async def _reclaim(self, request: pb.TransferRequest, pool: Pool, room: list[int]) -> None:
        address = request.ticket.owner.address
        abort = pb.AbortRequest(lease_id=request.ticket.lease_id, transfer_id=request.transfer_id)
        stranded = 0
        while True:
            try:
                await self._owner(address).Abort(
                    abort, timeout=ABORT_TIMEOUT_SECONDS, metadata=self._dialer.metadata()
                )
                break
            except grpc.aio.AioRpcError as error:
                # Whatever answers there without a TransferService is not the owner any more.
                gone = error.code() == grpc.StatusCode.UNIMPLEMENTED or await _refuses(address)
                logger.debug("abort at %s: %s", address, error.details())
            if not (gone or stranded):
                pool.allocator.strand(stranded := len(room))
            await asyncio.sleep(SETTLE_SECONDS)
            if gone:
                break
        pool.allocator.strand(-stranded)
        pool.allocator.release(room)

    def _owner(self, address: str) -> "pb.TransferServiceAsyncStub":
        return pb.TransferServiceStub(self._channel(address))

    def _channel(self, address: str) -> grpc.aio.Channel:
        if address not in self._channels:
            self._channels[address] = self._dialer.channel(address)
        return self._channels[address]

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()


async def _refuses(address: str) -> bool:
    """A closed port proves that the owner has stopped. Silence proves nothing."""
    try:
        async with asyncio.timeout(ABORT_TIMEOUT_SECONDS):
            _, writer = await asyncio.open_connection(*split_address(address))
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False
