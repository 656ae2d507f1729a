"""Remembers the workers that cannot reach each other, though the gateway reaches both."""

import logging
from collections.abc import Iterable
from itertools import combinations

from cachetools import TTLCache

from triptych.errors import DeadlineExceeded, TriptychError, Unavailable
from triptych.rpc.addresses import join_address
from triptych_gateway.fleet.replica import Replica
from triptych_gateway.fleet.session import Session
from triptych_gateway.fleet.worker_client import WorkerClient

logger = logging.getLogger(__name__)

LONGEST_MEMORY_SECONDS = 30
REMEMBERED_PAIRS = 4096


class BrokenLinks:
    """The pairs of workers between which a transfer has lately failed.

    A pair is forgotten after a while, because only another transfer can show that it has healed.
    """

    def __init__(self, recovery_seconds: float) -> None:
        seconds = min(recovery_seconds, LONGEST_MEMORY_SECONDS)
        # By session, so that a worker that was lost comes back with a clean record.
        self._pairs: TTLCache[frozenset[Session], bool] = TTLCache(REMEMBERED_PAIRS, seconds)

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def learn_from(self, error: TriptychError, workers: Iterable[WorkerClient]) -> None:
        """A failed transfer lists both of its ends, which are among the attempt's workers."""
        if not isinstance(error, Unavailable | DeadlineExceeded):
            return
        ends = [each for each in workers if _addresses(each.replica) & set(error.peer_addresses)]
        for one, other in combinations(ends, 2):
            if one.replica.address != other.replica.address:
                self._pairs[frozenset((one.session, other.session))] = True
                logger.warning("avoiding the link between %s and %s", one.replica, other.replica)

    def is_broken(self, one: Replica, other: Replica) -> bool:
        return frozenset((one.session, other.session)) in self._pairs


def _addresses(replica: Replica) -> set[str]:
    """The replica's address as the gateway knows it, and as its peers do."""
    rendezvous = replica.info.capabilities.rendezvous
    return {
        replica.address,
        replica.info.owner.address,
        join_address(rendezvous.host, rendezvous.port),
    }
