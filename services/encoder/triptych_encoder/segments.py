"""Turns an image's claimed units into the segments, each with a ticket, that Encode returns."""

import asyncio
from typing import NamedTuple

from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych.memory.pool import Pool
from triptych.multimodal.item import Units
from triptych.protocol.ranges import positions_of, ranges_of
from triptych.transfer.leases import Leases, Outcome
from triptych_encoder.batcher import Claim

# Each ticket costs prefill two calls, and lets it start while the rest of the image is encoded.
PENDING_RUNS = 4


class UnitRun(NamedTuple):
    """Neighbouring units of one image that share a ticket."""

    first_row: int  # counted within the image's own embeddings
    pool_rows: list[int]
    outcomes: list[Outcome]  # empty when the embeddings are ready


def issue_segments(
    leases: Leases,
    pool: Pool,
    units: Units,
    claims: list[Claim],
    layout: pb.ImageLayout,
    holder_id: str,
    batch_rows: int,
) -> list[pb.Segment]:
    """Issue a ticket for each run of the image's units, and say which placeholders it fills."""
    positions = positions_of(layout.spans)
    segments = []
    pending_rows = max(batch_rows, units.rows // PENDING_RUNS)
    for first_row, rows, outcomes in _runs(units, claims, pending_rows):
        outcome = asyncio.ensure_future(_first_error(outcomes)) if outcomes else None
        content = pb.EmbeddingContent(
            grid=units.item.placeholders.grid,
            image_key=units.item.key,
            encoder_digest=units.encoder_digest,
            first_row=first_row,
            pending=outcome is not None,
        )
        ticket = leases.issue(pool, rows, content, holder_id, outcome)
        spans = ranges_of(positions[first_row : first_row + len(rows)])
        segments.append(pb.Segment(ticket=ticket, rows=pb.Range(count=len(rows)), spans=spans))
    return segments


def _runs(units: Units, claims: list[Claim], pending_rows: int) -> list[UnitRun]:
    """One run for each stretch of ready units. Pending ones make runs of up to `pending_rows`."""
    runs: list[UnitRun] = []
    for index, claim in zip(units.indices, claims, strict=True):
        run = UnitRun(index * units.unit_rows, list(claim.rows), _pending_outcomes(claim))
        if runs and _can_join(runs[-1], run, pending_rows):
            runs[-1].pool_rows.extend(run.pool_rows)
            runs[-1].outcomes.extend(run.outcomes)
        else:
            runs.append(run)
    return runs


def _can_join(earlier: UnitRun, later: UnitRun, pending_rows: int) -> bool:
    if earlier.first_row + len(earlier.pool_rows) != later.first_row:
        return False
    if earlier.outcomes and later.outcomes:
        return len(earlier.pool_rows) + len(later.pool_rows) <= pending_rows
    return not earlier.outcomes and not later.outcomes


def _pending_outcomes(claim: Claim) -> list[Outcome]:
    """What a ticket for this unit must wait for, which is nothing once it has been encoded."""
    if claim.job is None:
        return []
    outcome = claim.job.outcome
    has_succeeded = outcome.done() and outcome.result() is None
    return [] if has_succeeded else [outcome]


async def _first_error(outcomes: list[Outcome]) -> TriptychError | None:
    for outcome in outcomes:
        if error := await asyncio.shield(outcome):
            return error
    return None
