"""Holds the leases that one call to a worker brings back."""

import asyncio
import logging
import secrets
from contextlib import suppress

import grpc

from triptych import v1 as pb
from triptych.serving.tasks import Tasks
from triptych_gateway.replica import Replica

logger = logging.getLogger(__name__)

RELEASE_TIMEOUT_SECONDS = 10


class Holder:
    """Renews its leases until it is released, at the latest when its `with` block ends.

    It names them by its own id, so it can also free tickets whose reply it never saw.
    """

    def __init__(self, tasks: Tasks, users: int = 1) -> None:
        self._users = users
        self._tasks = tasks
        self._id = secrets.token_hex(16)
        self._released = asyncio.Event()

    def __enter__(self) -> "Holder":
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def hold_at(self, replica: Replica) -> str:
        """The `holder_id` for a call to this worker."""
        replica.holders += 1
        # In a task of its own, which a cancelled request cannot interrupt.
        self._tasks.spawn(self._keep(replica))
        return self._id

    def leave(self) -> None:
        """One user has no more need of the leases. The last one releases them."""
        self._users -= 1
        if not self._users:
            self.release()

    def release(self) -> None:
        self._released.set()

    async def _keep(self, replica: Replica) -> None:
        owner = pb.TransferServiceStub(replica.channel)
        metadata = replica.dialer.metadata()
        interval = replica.info.capabilities.lease_ttl_seconds / 3
        while not await self._is_released_within(interval):
            with suppress(grpc.RpcError):  # if the lease is lost, whoever redeems it will say so
                await owner.Renew(
                    pb.RenewRequest(holder_id=self._id), timeout=interval, metadata=metadata
                )
        try:
            release = pb.ReleaseRequest(holder_id=self._id)
            await owner.Release(
                release, timeout=RELEASE_TIMEOUT_SECONDS, wait_for_ready=True, metadata=metadata
            )
        except grpc.RpcError as error:
            logger.warning("%s: leases are left to expire: %s", replica, error.code().name)
        replica.holders -= 1

    async def _is_released_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._released.wait(), seconds)
        return self._released.is_set()
