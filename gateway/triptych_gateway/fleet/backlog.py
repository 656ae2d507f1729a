"""Adds up the workers' backlogs, to give the signal that each stage is scaled by."""

from statistics import fmean

from triptych import v1 as pb
from triptych_gateway.fleet.replica import Replica


def backlog_seconds(workers: list[Replica], stage: "pb.Stage.ValueType") -> float:
    """How long a stage's workers would take over the work that waits for them alone."""
    reports = [each for worker in workers for each in worker.info.load.backlogs]
    backlogs = [each for each in reports if each.stage == stage]
    rates = [each.tokens_per_second for each in backlogs if each.tokens_per_second]
    if not rates:
        return 0
    # A worker that has done no work yet is taken to be as fast as the others.
    return sum(each.tokens for each in backlogs) / (fmean(rates) * len(backlogs))
