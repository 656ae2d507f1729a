"""The default way to redeem a ticket: its owner WRITEs."""

import asyncio
import logging
import secrets

import grpc

from triptych import v1 as pb
from triptych.memory.pool import Pool
from triptych.rpc.addresses import split_address
from triptych.rpc.calls import calling
from triptych.rpc.tasks import BackgroundTasks
from triptych.transfer.agent import NixlAgent
from triptych.transfer.owners import OwnerChannels

logger = logging.getLogger(__name__)

TRANSFER_TIMEOUT_SECONDS = 60
ABORT_TIMEOUT_SECONDS = 10
# A dead owner's last bytes may still be in our socket buffers.
SETTLE_SECONDS = 1


class WriteFetcher:
    """The consumer's side of a transfer in which it asks the owner to write."""

    def __init__(self, agent: NixlAgent, owners: OwnerChannels, tasks: BackgroundTasks) -> None:
        self._agent = agent
        self._owners = owners
        self._tasks = tasks

    async def fetch(
        self, ticket: pb.Ticket, rows: pb.Range, pool: Pool, destination_rows: list[int]
    ) -> str:
        """Have the ticket's `rows` written into `destination_rows`, and return the transport."""
        request = pb.TransferRequest(
            ticket=ticket,
            transfer_id=secrets.token_hex(16),
            rows=[rows],
            destination=self._agent.destination(pool, destination_rows),
        )
        address = ticket.owner.address
        try:
            with (
                calling(f"the ticket's owner {address}", address),
                self._owners.stub(address) as owner,
            ):
                done = await owner.Transfer(
                    request, timeout=TRANSFER_TIMEOUT_SECONDS, metadata=self._owners.metadata()
                )
        except BaseException:
            # The write may still land, so nobody else gets these rows until we know it cannot.
            pool.allocator.retain(destination_rows)
            self._tasks.spawn_isolated(self._reclaim(request, pool, list(destination_rows)))
            raise
        return done.transport

    async def _reclaim(
        self, request: pb.TransferRequest, pool: Pool, destination_rows: list[int]
    ) -> None:
        """Release a failed transfer's rows, once its owner has aborted it or is gone."""
        address = request.ticket.owner.address
        abort = pb.AbortRequest(lease_id=request.ticket.lease_id, transfer_id=request.transfer_id)
        stranded = 0
        while True:
            try:
                with self._owners.stub(address) as owner:
                    await owner.Abort(
                        abort, timeout=ABORT_TIMEOUT_SECONDS, metadata=self._owners.metadata()
                    )
                break
            except grpc.aio.AioRpcError as error:
                # Whatever answers there without a TransferService is not the owner any more.
                gone = error.code() == grpc.StatusCode.UNIMPLEMENTED or await _port_is_closed(
                    address
                )
                logger.debug("abort at %s: %s", address, error.details())
            if not (gone or stranded):
                stranded = len(destination_rows)
                pool.allocator.strand(stranded)
            await asyncio.sleep(SETTLE_SECONDS)
            if gone:
                break
        pool.allocator.strand(-stranded)
        pool.allocator.release(destination_rows)


async def _port_is_closed(address: str) -> bool:
    """Whether the port refuses us, which proves that the owner has stopped. Silence does not."""
    try:
        async with asyncio.timeout(ABORT_TIMEOUT_SECONDS):
            _, writer = await asyncio.open_connection(*split_address(address))
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False
