"""Converts between lists of positions and the runs that stand for them in messages."""

from collections.abc import Iterable

from triptych import v1 as pb


def ranges_of(positions: Iterable[int]) -> list[pb.Range]:
    runs: list[list[int]] = []
    for position in positions:
        if runs and runs[-1][1] == position:
            runs[-1][1] += 1
        else:
            runs.append([position, position + 1])
    return [pb.Range(start=start, count=end - start) for start, end in runs]


def positions_of(ranges: Iterable[pb.Range]) -> list[int]:
    """List every position in the ranges. If a caller sent them, bound `total_count` first."""
    return [at for run in ranges for at in range(run.start, run.start + run.count)]


def total_count(ranges: Iterable[pb.Range]) -> int:
    return sum(run.count for run in ranges)
