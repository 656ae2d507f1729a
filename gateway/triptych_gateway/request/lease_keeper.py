"""Holds the leases that one call to a worker brings back."""

import asyncio
import secrets
from contextlib import suppress

import grpc

from triptych import v1 as pb
from triptych.errors import Unavailable
from triptych.rpc.tasks import BackgroundTasks
from triptych_gateway.fleet.session import Session


class LeaseKeeper:
    """Renews its leases until it is released, at the latest when its `with` block ends.

    It names them by its own id, so it can also free tickets whose reply it never saw.
    """

    def __init__(self, tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self._released = asyncio.Event()

    def __enter__(self) -> "LeaseKeeper":
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def hold_at(self, session: Session) -> str:
        """The `holder_id` for a call to this worker."""
        holder_id = session.id + secrets.token_hex(8)
        session.replica.holders += 1
        # In a task of its own, which a cancelled request cannot interrupt.
        self._tasks.spawn(self._keep(session, holder_id))
        return holder_id

    def release(self) -> None:
        self._released.set()

    async def _keep(self, session: Session, holder_id: str) -> None:
        replica = session.replica
        owner, metadata = pb.TransferServiceStub(replica.channel), replica.dialer.metadata()
        interval = replica.info.capabilities.lease_ttl_seconds / 3
        with suppress(Unavailable, grpc.RpcError):  # a session's leases end with it
            async with session.cancel_if_lost():
                while not await self._is_released_within(interval):
                    await owner.Renew(pb.RenewRequest(holder_id=holder_id), metadata=metadata)
                await owner.Release(pb.ReleaseRequest(holder_id=holder_id), metadata=metadata)
        replica.holders -= 1

    async def _is_released_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._released.wait()
        return self._released.is_set()
