"""The consumer's side of a transfer."""

import logging
import time

from cachetools import LRUCache

from triptych import v1 as pb
from triptych.errors import InvalidRequest, Mismatch
from triptych.memory.pool import Pool
from triptych.rpc.addresses import check_allowed
from triptych.rpc.calls import calling
from triptych.rpc.dialer import Dialer
from triptych.rpc.tasks import BackgroundTasks
from triptych.settings import WorkerSettings
from triptych.telemetry.requests import current_request
from triptych.telemetry.tracing import span
from triptych.transfer.agent import NixlAgent
from triptych.transfer.leases import Leases
from triptych.transfer.metrics import TransferMetrics
from triptych.transfer.owners import OwnerChannels
from triptych.transfer.reads import ReadFetcher
from triptych.transfer.remote_agents import REMEMBERED_PEERS
from triptych.transfer.tensor_specs import tensor_specs, ticket_rows
from triptych.transfer.writes import WriteFetcher

logger = logging.getLogger(__name__)

PROBES = 4  # the first also connects and touches the pages


class TicketRedeemer:
    """A worker's means of turning another worker's ticket into rows of its own pool."""

    def __init__(
        self,
        agent: NixlAgent,
        leases: Leases,
        settings: WorkerSettings,
        tasks: BackgroundTasks,
        metrics: TransferMetrics,
        scratch: Pool,
    ) -> None:
        """`scratch` has one row that nothing else uses."""
        self.rows_received = 0
        self.own_leases = leases
        self._agent = agent
        self._settings = settings
        self._metrics = metrics
        self._scratch = scratch
        self._owners = OwnerChannels(Dialer(settings), tasks)
        self._write_fetcher = WriteFetcher(agent, self._owners, tasks)
        self._read_fetcher = ReadFetcher(agent, self._owners, tasks, scratch)
        self._warned_of_tcp: LRUCache[str, bool] = LRUCache(REMEMBERED_PEERS)

    def check(self, ticket: pb.Ticket, rows: pb.Range, pool: Pool) -> None:
        """Refuse a bad ticket before any destination rows are reserved for it."""
        if not self.own_leases.issued(ticket):
            check_allowed(ticket.owner.address, self._settings.allowed_peers)
        ours = self.own_leases.fingerprint
        if ticket.model_fingerprint != ours:
            raise Mismatch(
                f"the ticket comes from model {ticket.model_fingerprint}, but this worker runs "
                f"{ours}: the configuration, weights or dtype differ"
            )
        if ticket.whole_weights_digest != self.own_leases.whole_weights_digest:
            raise Mismatch("the ticket comes from a model with other weights than this worker's")
        available = ticket_rows(ticket)
        if list(ticket.tensors) != tensor_specs(pool, available):
            raise Mismatch(f"the ticket's tensors do not fit this worker's {pool.name} pool")
        if not rows.count or rows.start + rows.count > available:
            raise InvalidRequest(f"rows must name some of the ticket's {available} rows")

    async def wait_for(self, ticket: pb.Ticket) -> None:
        """Wait until a pending ticket's embeddings have been computed.

        This is kept apart from the transfer, which has a deadline and may strand its destination
        rows.
        """
        if not ticket.embedding.pending:
            return
        address = ticket.owner.address
        with span("await embeddings"), calling(f"the encoder {address}", address):
            if self.own_leases.issued(ticket):
                await self.own_leases.ready(ticket.lease_id)
                return
            await self._owners.connect(address)
            request = pb.AwaitRequest(lease_ids=[ticket.lease_id])
            with self._owners.stub(address) as owner:
                await owner.Await(request, metadata=self._owners.metadata())

    async def redeem(
        self, ticket: pb.Ticket, rows: pb.Range, pool: Pool, destination_rows: list[int]
    ) -> None:
        """Copy a checked ticket's finished `rows` into `destination_rows`, held by the caller."""
        address = ticket.owner.address
        size = len(destination_rows) * pool.row_bytes
        is_read = self._settings.transfer == "read" and ticket.HasField("source")
        attributes = {
            "triptych.transfer.source": address,
            "triptych.transfer.operation": "read" if is_read else "write",
            "triptych.transfer.bytes": size,
        }
        await self._owners.connect(address)
        started = time.perf_counter()
        with span(f"transfer {pool.name}", attributes) as current, current_request().work.running():
            fetcher = self._read_fetcher if is_read else self._write_fetcher
            transport = await fetcher.fetch(ticket, rows, pool, destination_rows)
            current.set_attribute("triptych.transfer.transport", transport)
        self.rows_received += len(destination_rows)
        self._metrics.count(pool.name, transport, size, time.perf_counter() - started)
        if "tcp" in transport and address not in self._warned_of_tcp:
            self._warned_of_tcp[address] = True
            logger.warning("tensors from %s come over TCP; see `triptych doctor`", address)

    async def measure(self, address: str) -> pb.MeasureLinkResponse:
        """Time a few writes from the worker at `address`, and report the fastest."""
        check_allowed(address, self._settings.allowed_peers)
        request = pb.ProbeRequest(destination=self._agent.destination(self._scratch, [0]))
        metadata = self._owners.metadata()
        with calling(address), self._owners.stub(address) as peer:
            probes = [await peer.Probe(request, metadata=metadata) for _ in range(PROBES)]
        seconds = min(probe.write_seconds for probe in probes)
        return pb.MeasureLinkResponse(
            transport=probes[-1].transport, bytes_per_second=self._scratch.row_bytes / seconds
        )

    async def close(self) -> None:
        await self._owners.close()
