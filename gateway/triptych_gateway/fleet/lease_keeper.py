"""Keeps a request's tensors in place on the workers, and frees them on every path."""

import asyncio
import secrets
from contextlib import suppress
from typing import Self

from triptych.errors import TriptychError
from triptych.rpc.tasks import BackgroundTasks
from triptych_gateway.fleet.worker_client import WorkerClient

RENEWALS_PER_TTL = 3


class LeaseKeeper:
    """The holder of some leases. It renews them until `release`, or the end of its `with` block.

    It names them by a holder id of its own, so it can also free tickets whose reply it never saw.
    """

    def __init__(self, tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self._released = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def hold_at(self, worker: WorkerClient) -> str:
        """The `holder_id` for one call to this worker."""
        holder_id = worker.session.id + secrets.token_hex(8)
        worker.replica.lease_keepers += 1
        # In a task of its own, which a cancelled request cannot interrupt.
        self._tasks.spawn_isolated(self._keep(worker, holder_id))
        return holder_id

    def release(self) -> None:
        self._released.set()

    async def _keep(self, worker: WorkerClient, holder_id: str) -> None:
        interval = worker.capabilities.lease_ttl_seconds / RENEWALS_PER_TTL
        try:
            async with worker.session.cancel_if_lost():
                while not await self._is_released_within(interval):
                    await worker.renew(holder_id)
                await worker.release(holder_id)
        except TriptychError:
            pass  # the leases end with their session, or else they expire
        finally:
            worker.replica.lease_keepers -= 1

    async def _is_released_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._released.wait()
        return self._released.is_set()
