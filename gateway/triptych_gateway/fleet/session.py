"""A stretch of time in which one worker process has answered this gateway."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from triptych.errors import Unavailable
from triptych.rpc.calls import calling

if TYPE_CHECKING:
    from triptych_gateway.fleet.replica import Replica


class Session:
    """When it ends, all that waits on the worker is interrupted, and its leases there end too."""

    def __init__(self, replica: "Replica") -> None:
        self.replica = replica
        self.id = secrets.token_hex(8)  # begins each of its holder ids
        self.ending = ""  # why it has ended
        self.crashed = False  # it ended without a drain
        self._waits: set[asyncio.Timeout] = set()

    def end(self, reason: str) -> None:
        if not self.ending:
            self.ending, self.crashed = reason, not self.replica.info.draining
            for wait in self._waits:
                wait.reschedule(0)

    @asynccontextmanager
    async def cancel_if_lost(self) -> AsyncIterator[None]:
        """A frozen worker closes no connection, so a wait on it would never fail by itself."""
        try:
            async with asyncio.timeout(0 if self.ending else None) as wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            raise Unavailable(f"{self.replica}: {self.ending}") from None
        finally:
            self._waits.remove(wait)

    @asynccontextmanager
    async def call(self, is_work: bool = True) -> AsyncIterator[None]:
        self.replica.calls += is_work
        self.replica.turns += is_work
        try:
            async with self.cancel_if_lost():
                with calling(str(self.replica)):
                    yield
        finally:
            self.replica.calls -= is_work


@asynccontextmanager
async def cancel_if_any_lost(sessions: Iterable[Session]) -> AsyncIterator[None]:
    async with AsyncExitStack() as held:
        for session in sessions:
            await held.enter_async_context(session.cancel_if_lost())
        yield
