"""Remembers the workers that cannot reach each other, though the gateway reaches both."""

import logging
from collections.abc import Iterable
from itertools import combinations

from cachetools import TTLCache

from triptych.errors import TriptychError
from triptych.rpc.addresses import join_address
from triptych_gateway.fleet.replica import Replica
from triptych_gateway.fleet.session import Session

logger = logging.getLogger(__name__)

LONGEST_MEMORY_SECONDS = 30
SILENCES = ("UNAVAILABLE", "DEADLINE_EXCEEDED")


class BrokenLinks:
    def __init__(self, recovery_seconds: float) -> None:
        seconds = min(recovery_seconds, LONGEST_MEMORY_SECONDS)
        # By session, so that a worker that was lost comes back with a clean record.
        self._pairs: TTLCache[frozenset[Session], bool] = TTLCache(4096, seconds)

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def learn_from(self, error: TriptychError, sessions: Iterable[Session]) -> None:
        """A failed hand-off names both of its ends. One call may draw on several encoders."""
        words = {word.rstrip(":") for word in str(error).split()}
        ends = [session for session in sessions if words & _addresses(session.replica)]
        for one, other in combinations(ends, 2):
            if error.code in SILENCES and one.replica.address != other.replica.address:
                self._pairs[frozenset((one, other))] = True
                logger.warning("avoiding the link between %s and %s", one.replica, other.replica)

    def separate(self, one: Replica, other: Replica) -> bool:
        return frozenset((one.session, other.session)) in self._pairs


def _addresses(replica: Replica) -> set[str]:
    """As the gateway knows it, and as its peers do."""
    place = replica.info.capabilities.rendezvous
    return {replica.address, replica.info.owner.address, join_address(place.host, place.port)}
