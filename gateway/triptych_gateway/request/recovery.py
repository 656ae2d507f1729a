"""Decides whether a request goes on after a failure."""

import asyncio
import hashlib
import logging
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from triptych.errors import (
    Abandoned,
    CacheMiss,
    InvalidRequest,
    Overloaded,
    TriptychError,
    Unavailable,
)
from triptych.protocol.names import stage_name
from triptych.settings import FrontSettings
from triptych_gateway.fleet.replica import Replica
from triptych_gateway.fleet.session import Session, cancel_if_any_lost
from triptych_gateway.inputs.preparer import PreparedRequest
from triptych_gateway.routing.broken_links import BrokenLinks

logger = logging.getLogger(__name__)

# What a worker says when a peer is lost, a lease has gone with it, or it is itself stopping.
PASSING = ("UNAVAILABLE", "NOT_FOUND", "DEADLINE_EXCEEDED", "CANCELLED", "RESOURCE_EXHAUSTED")
LONGEST_PAUSE_SECONDS = 2
BAN_SECONDS = 60


class Bans:
    """Remembers requests that seem to kill workers, because their clients will send them again."""

    def __init__(self) -> None:
        self._reasons: dict[bytes, str] = {}

    def add(self, prepared: PreparedRequest, reason: str) -> None:
        self._reasons[key := _identify(prepared)] = reason
        asyncio.get_running_loop().call_later(BAN_SECONDS, self._reasons.pop, key, None)

    def check(self, prepared: PreparedRequest) -> None:
        if self._reasons and (reason := self._reasons.get(_identify(prepared))):
            raise Abandoned(f"the same request was given up under {BAN_SECONDS} s ago: {reason}")


class Recovery:
    """One request's budget: a number of crashed workers, and a time for all other failures."""

    def __init__(
        self, prepared: PreparedRequest, settings: FrontSettings, bans: Bans, cuts: BrokenLinks
    ) -> None:
        bans.check(prepared)
        self.failures: Counter[Replica] = Counter()  # the next attempt prefers other workers
        self._prepared = prepared
        self._settings = settings
        self._bans = bans
        self._cuts = cuts
        self._crashes: Counter[str] = Counter()  # by stage
        self.see_progress()

    def see_progress(self) -> None:
        self._failing_since: float | None = None
        self._pause = 0.05

    async def wait_or_raise(
        self, error: TriptychError, sessions: Iterable[Session], begun: bool
    ) -> None:
        """Return when the next attempt may start, or raise."""
        # Before the first token the client can still be told to come back later.
        if isinstance(error, InvalidRequest) or (isinstance(error, Overloaded) and not begun):
            raise error
        if isinstance(error, CacheMiss):  # nobody's fault, and the next attempt takes no shortcut
            return
        await _look_at(sessions)
        lost = [session for session in sessions if session.ending]
        if not lost and error.code not in PASSING:
            raise error
        self.failures.update(session.replica for session in lost or sessions)
        if lost:
            self._count_crashes(lost, error)
            self.see_progress()
        else:
            self._cuts.learn_from(error, sessions)
            await self._wait(error)
        logger.info("trying again after %s", error)

    def _count_crashes(self, lost: list[Session], error: TriptychError) -> None:
        self._crashes.update({stage_name(each.replica.stage) for each in lost if each.crashed})
        for stage, count in self._crashes.items():
            if count > self._settings.max_retries:
                reason = f"{count} {stage} workers were lost while they held it (--max-retries)"
                if count > 1:
                    self._bans.add(self._prepared, reason)
                raise Abandoned(f"the request was given up: {reason}. The last was {error}")

    async def _wait(self, error: TriptychError) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since >= (limit := self._settings.recovery_seconds):
            raise Unavailable(f"still failing after {limit:g} s (--recovery-seconds): {error}")
        await asyncio.sleep(self._pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)


async def _look_at(sessions: Iterable[Session]) -> None:
    """An error can outrun the news of a death, or come from the dead worker's peer."""
    # Only until one is known to be lost: a frozen worker would take its full time again.
    with suppress(Unavailable):
        async with cancel_if_any_lost(sessions):
            await asyncio.gather(*(session.replica.refresh() for session in sessions))


def _identify(prepared: PreparedRequest) -> bytes:
    return hashlib.sha256(prepared.prompt.SerializeToString()).digest()  # with the images' keys
