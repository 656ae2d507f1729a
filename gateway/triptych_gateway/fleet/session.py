"""Interrupts all that waits on a worker, as soon as that worker is lost."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from triptych.errors import Unavailable
from triptych_gateway.fleet.token_feed import TokenFeed


class Session:
    """A stretch of time in which one worker process has answered this gateway.

    When it ends, every wait on the worker is interrupted, and the gateway's leases there end too.
    A worker that comes back gets a new session.
    """

    def __init__(self, worker_name: str) -> None:
        self.id = secrets.token_hex(8)  # begins each of its holder ids
        self.end_reason = ""  # empty while it lasts
        self.crashed = False  # it ended without a drain
        self.feed = TokenFeed()  # only a decode worker fills it
        self.adapters: set[str] = set()  # the digests of those that the worker is thought to hold
        self.sending: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # likewise
        self._worker_name = worker_name
        self._waits: set[asyncio.Timeout] = set()

    @property
    def has_ended(self) -> bool:
        return bool(self.end_reason)

    def end(self, reason: str, crashed: bool) -> None:
        if self.has_ended:
            return
        self.end_reason = reason
        self.crashed = crashed
        for wait in self._waits:
            wait.reschedule(0)

    @asynccontextmanager
    async def cancel_if_lost(self) -> AsyncIterator[None]:
        """Cancels the block, and raises `Unavailable`, if the session ends.

        A frozen worker closes no connection, so a wait on it would never fail by itself.
        """
        if self.has_ended:  # before the block can touch a channel that may be closed
            raise self._lost()
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            raise self._lost() from None
        finally:
            self._waits.remove(wait)

    def _lost(self) -> Unavailable:
        return Unavailable(f"{self._worker_name}: {self.end_reason}")


@asynccontextmanager
async def cancel_if_any_lost(sessions: Iterable[Session]) -> AsyncIterator[None]:
    async with AsyncExitStack() as guards:
        for session in sessions:
            await guards.enter_async_context(session.cancel_if_lost())
        yield
