"""Turns an image's claimed units into the segments, each with a ticket, that Encode returns."""

from typing import NamedTuple

from triptych import v1 as pb
from triptych.memory.pool import Pool
from triptych.protocol.ranges import positions_of, ranges_of
from triptych.transfer.leases import Leases, Outcome
from triptych_encoder.batcher import Claim
from triptych_encoder.tiler import ImageUnits


class UnitRun(NamedTuple):
    """Neighbouring units of one image that share a ticket."""

    first_row: int  # counted within the image's own embeddings
    pool_rows: list[int]
    outcome: Outcome | None  # None when the embeddings are ready


def issue_segments(
    leases: Leases,
    pool: Pool,
    units: ImageUnits,
    claims: list[Claim],
    layout: pb.ImageLayout,
    holder_id: str,
) -> list[pb.Segment]:
    """Issue a ticket for each run of the image's units, and say which placeholders it fills."""
    positions = positions_of(layout.spans)
    segments = []
    for first_row, rows, outcome in _runs(units, claims):
        content = pb.EmbeddingContent(
            grid=units.image.expansion.grid,
            image_key=units.image.key,
            first_row=first_row,
            pending=outcome is not None,
        )
        ticket = leases.issue(pool, rows, content, holder_id, outcome)
        spans = ranges_of(positions[first_row : first_row + len(rows)])
        segments.append(pb.Segment(ticket=ticket, rows=pb.Range(count=len(rows)), spans=spans))
    return segments


def _runs(units: ImageUnits, claims: list[Claim]) -> list[UnitRun]:
    """One run for each unit that is pending, and one for each stretch of those that are ready."""
    runs: list[UnitRun] = []
    for index, claim in zip(units.indices, claims, strict=True):
        run = UnitRun(index * units.unit_rows, list(claim.rows), _pending_outcome(claim))
        if runs and _can_join(runs[-1], run):
            runs[-1].pool_rows.extend(run.pool_rows)
        else:
            runs.append(run)
    return runs


def _can_join(earlier: UnitRun, later: UnitRun) -> bool:
    are_ready = earlier.outcome is None and later.outcome is None
    return are_ready and earlier.first_row + len(earlier.pool_rows) == later.first_row


def _pending_outcome(claim: Claim) -> Outcome | None:
    """What a ticket for this unit must wait for, or None if it has been encoded successfully."""
    if claim.job is None:
        return None
    outcome = claim.job.outcome
    has_succeeded = outcome.done() and outcome.result() is None
    return None if has_succeeded else outcome
