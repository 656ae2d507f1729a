"""Holds each caller to its `max_running` and `tokens_per_minute`, across a gateway's processes."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from triptych.errors import OverQuota
from triptych.models.digests import digest_text
from triptych.rpc.admission import Tally
from triptych_gateway.callers.keys import Caller
from triptych_gateway.siblings import Siblings

SECOND = 10**9
MINUTE = 60 * SECOND


@dataclass(frozen=True)
class TokenBucket:
    """A minute's tokens, which come back at a steady rate. Without a rate it is endless.

    An answer's length is not known beforehand, so the last request to get in may overdraw it.
    """

    per_minute: int | None
    full_at: Tally  # in nanoseconds on the host's clock

    def check(self) -> None:
        wait = self.full_at.total - MINUTE - time.monotonic_ns()
        if self.per_minute and wait > 0:
            reason = f"this key has used up its {self.per_minute} tokens_per_minute"
            raise OverQuota(reason, math.ceil(wait / SECOND))

    def spend(self, tokens: int) -> None:
        if self.per_minute:
            idle = max(0, time.monotonic_ns() - self.full_at.total)
            self.full_at.add(idle + tokens * MINUTE // self.per_minute)


class Quotas:
    """What each caller has running, and has lately spent."""

    def __init__(self, siblings: Siblings | None) -> None:
        self._siblings = siblings
        self._tallies: dict[str, Tally] = {}

    @contextmanager
    def running(self, name: str, caller: Caller) -> Iterator[TokenBucket]:
        """Counts one request while the block runs, or raises `OverQuota`."""
        running = self._tally(f"running {name}")
        # A new rate starts afresh, so that the debt of a mistyped one does not outlast it.
        rate = caller.tokens_per_minute
        bucket = TokenBucket(rate, self._tally(f"tokens {rate} {name}", is_one_cell=True))
        bucket.check()
        running.add(1)  # first, so that two processes cannot both take the last place
        try:
            if caller.max_running and running.total > caller.max_running:
                raise OverQuota(f"this key has {caller.max_running} requests running (max_running)")
            yield bucket
        finally:
            running.add(-1)

    def _tally(self, name: str, is_one_cell: bool = False) -> Tally:
        if name not in self._tallies:
            shared = self._siblings and self._siblings.tally(digest_text(name), is_one_cell)
            self._tallies[name] = shared or Tally()
        return self._tallies[name]
