"""Ranks a stage's replicas by how busy they are."""

from collections import Counter

from triptych import v1 as pb
from triptych_gateway.fleet.replica import Replica

# How many more calls than the least busy a worker may have and still be chosen for its cache.
# An encoder's hits do not queue, and decode runs its calls in one batch.
SPARE_CALLS = {pb.STAGE_ENCODER: 16, pb.STAGE_PREFILL: 4, pb.STAGE_DECODE: 8}
SPARE_RATIO = 1.5


def shortlist(replicas: list[Replica], failures: Counter[Replica]) -> list[Replica]:
    """The replicas that are nearly as good a choice as the best, the least busy first.

    One that has failed this request more often, or that is slow to answer, is left out.
    """
    ranked = sorted(replicas, key=lambda replica: (failures[replica], replica.busyness))
    best = ranked[0]
    most_calls = best.active_calls * SPARE_RATIO + SPARE_CALLS[best.stage]
    return [
        replica
        for replica in ranked
        if failures[replica] == failures[best]
        and replica.is_slow == best.is_slow
        and replica.active_calls <= most_calls
    ]
