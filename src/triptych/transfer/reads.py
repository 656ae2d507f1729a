"""`--transfer read`: the consumer READs, and then asks whether the lease held throughout."""

import asyncio

from cachetools import LRUCache

from triptych import v1 as pb
from triptych.errors import InvalidRequest, Mismatch, Unavailable
from triptych.memory.pool import Pool
from triptych.protocol.ranges import positions_of, ranges_of, total_count
from triptych.rpc.calls import calling
from triptych.rpc.tasks import BackgroundTasks
from triptych.transfer.agent import NixlAgent
from triptych.transfer.owners import OwnerChannels
from triptych.transfer.remote_agents import REMEMBERED_PEERS
from triptych.transfer.tensor_specs import ticket_rows
from triptych.transfer.transports import UNKNOWN

READ_TIMEOUT_SECONDS = 60
STRANDED_AFTER_SECONDS = 10


class ReadFetcher:
    """The consumer's side of a transfer in which it reads the owner's memory itself."""

    def __init__(
        self, agent: NixlAgent, owners: OwnerChannels, tasks: BackgroundTasks, scratch: Pool
    ) -> None:
        self._agent = agent
        self._owners = owners
        self._tasks = tasks
        self._scratch = scratch
        self._peers: LRUCache[tuple[str, str], pb.ProbeResponse] = LRUCache(REMEMBERED_PEERS)

    async def fetch(
        self, ticket: pb.Ticket, rows: pb.Range, pool: Pool, destination_rows: list[int]
    ) -> str:
        """Read the ticket's `rows` into `destination_rows`, and return the transport.

        Until this returns, what has landed there may be another request's data.
        """
        peer = await self._probe_owner(ticket.owner)
        source = pb.Destination(descriptors=_descriptors(ticket, rows, pool.row_bytes))
        source.MergeFrom(peer.source)
        pool.allocator.retain(destination_rows)  # the read cannot be cancelled
        reading = asyncio.create_task(self._agent.read(pool, destination_rows, source))
        self._tasks.spawn_isolated(_release_after(reading, pool, list(destination_rows)))
        await asyncio.wait([reading], timeout=READ_TIMEOUT_SECONDS)
        # Even after a failure, since a stale ticket is the better explanation.
        address = ticket.owner.address
        with calling(f"the ticket's owner {address}", address), self._owners.stub(address) as owner:
            await owner.Confirm(pb.ConfirmRequest(ticket=ticket), metadata=self._owners.metadata())
        if not reading.done():
            raise Unavailable(f"the NIXL read from {address} did not end").with_peers(address)
        reading.result()
        return peer.transport

    async def _probe_owner(self, owner: pb.Owner) -> pb.ProbeResponse:
        """Ask the owner, once, for its NIXL address and the transport between us.

        The address must come from the owner, since a ticket comes from the caller.
        """
        key = owner.address, owner.instance_id
        if key not in self._peers:
            request = pb.ProbeRequest(destination=self._agent.destination(self._scratch, [0]))
            with (
                calling(f"the ticket's owner {owner.address}", owner.address),
                self._owners.stub(owner.address) as stub,
            ):
                self._peers[key] = await stub.Probe(request, metadata=self._owners.metadata())
        transport = self._peers[key].transport
        if "tcp" in transport or transport == UNKNOWN:
            raise Mismatch(
                f"--transfer read is refused, because the transport from {owner.address} is "
                f"{transport}. Over TCP a reader that dies can crash the owner"
            )
        return self._peers[key]


def _descriptors(ticket: pb.Ticket, rows: pb.Range, row_bytes: int) -> list[pb.Descriptor]:
    source = ticket.source
    if total_count(source.rows) != ticket_rows(ticket) or source.pool_address >= 2**62:
        raise InvalidRequest("the ticket's source does not fit its tensors")
    if ticket_rows(ticket) > 2**24:
        raise InvalidRequest("the ticket has more rows than any pool")
    wanted = positions_of(source.rows)[rows.start : rows.start + rows.count]
    return [
        pb.Descriptor(
            address=source.pool_address + run.start * row_bytes, length_bytes=run.count * row_bytes
        )
        for run in ranges_of(wanted)
    ]


async def _release_after(
    reading: asyncio.Task[None], pool: Pool, destination_rows: list[int]
) -> None:
    """Release the rows once the read ends, and count them as stranded if that takes long."""
    await asyncio.wait([reading], timeout=STRANDED_AFTER_SECONDS)
    stranded = 0 if reading.done() else len(destination_rows)
    pool.allocator.strand(stranded)
    await asyncio.gather(reading, return_exceptions=True)
    pool.allocator.strand(-stranded)
    pool.allocator.release(destination_rows)
