"""Ranks a stage's replicas by whether a request fits on them, and by how busy they are."""

from collections import Counter
from collections.abc import Callable

from triptych import v1 as pb
from triptych_gateway.fleet.replica import Replica

# How many more calls than the least busy a worker may have and still be chosen for its cache.
# An encoder's hits do not queue, and decode runs its calls in one batch.
SPARE_CALLS = {pb.STAGE_ENCODER: 16, pb.STAGE_PREFILL: 4, pb.STAGE_DECODE: 8}
SPARE_RATIO = 1.5

IsUnfit = Callable[[Replica], bool]


def if_possible_without(replicas: list[Replica], is_unfit: IsUnfit) -> list[Replica]:
    """The fit replicas, or all of them if none is."""
    return [replica for replica in replicas if not is_unfit(replica)] or replicas


def holding_images(replicas: list[Replica], image_tokens: int) -> list[Replica]:
    """The replicas whose embedding pool is large enough, or that need none.

    If there is no such replica it gives all, so that one's refusal can name the flag to raise.
    """

    def is_too_small(replica: Replica) -> bool:
        return 0 < replica.info.capabilities.max_image_tokens < image_tokens

    return if_possible_without(replicas, is_too_small)


def shortlist(replicas: list[Replica], failures: Counter[Replica]) -> list[Replica]:
    """The replicas that are nearly as good a choice as the best, the least busy first.

    One that has failed this request more often, or that is slow to answer, is left out.
    """
    ranked = sorted(replicas, key=lambda replica: (failures[replica], replica.busyness))
    best = ranked[0]
    most_calls = best.load * SPARE_RATIO + SPARE_CALLS[best.stage]
    return [
        replica
        for replica in ranked
        if failures[replica] == failures[best]
        and replica.is_slow == best.is_slow
        and replica.load <= most_calls
    ]
