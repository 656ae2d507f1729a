"""Divides a request's time among its stages, and each stage's between work and waiting."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triptych import v1 as pb

STAGES_IN_ORDER = ("prepare", "encode", "prefill", "decode")
FIELDS = tuple(pb.Timings.DESCRIPTOR.fields_by_name)
WORKER_WAIT = "worker_wait"

ReportWork = Callable[[float], None]  # takes a worker's `work_seconds`


class RequestTimer:
    """One request's `Timings`. Each moment goes to one field, so that they add up to the whole."""

    def __init__(self) -> None:
        self._seconds = {name.removesuffix("_seconds"): 0.0 for name in FIELDS}
        self._open: Counter[str] = Counter()
        self._counted_until = time.perf_counter()
        # By stage: the seconds of calls that were cut short.
        self._unfinished: dict[str, float] = {}

    @property
    def current_stage(self) -> str | None:
        """Stages overlap, and the earliest is the one that the others wait for."""
        return next((name for name in STAGES_IN_ORDER if self._open[name]), None)

    def seconds(self) -> dict[str, float]:
        self._count()
        return {f"{name}_seconds": seconds for name, seconds in self._seconds.items()}

    @contextmanager
    def stage(self, name: str) -> Iterator[ReportWork]:
        """Counts the block as the stage's work, but for what a report leaves unexplained."""
        self._count()
        before = self._seconds[name]

        def report_work(seconds: float) -> None:
            self._count()
            self._move(self._seconds[name] - before - seconds, name, f"{name}_wait")

        self._open[name] += 1
        try:
            yield report_work
        except BaseException:
            self._count()
            spent = self._seconds[name] - before
            self._unfinished[name] = max(spent, self._unfinished.get(name, 0))
            raise
        finally:
            self._count()
            self._open[name] -= 1

    def write_off_attempt(self, last_token_at: float) -> None:
        """What a failed attempt spent after its last token was a wait for a sound worker."""
        while self._unfinished:
            name, seconds = self._unfinished.popitem()
            self._move(min(seconds, time.perf_counter() - last_token_at), name, WORKER_WAIT)

    def _count(self) -> None:
        now = time.perf_counter()
        self._seconds[self.current_stage or WORKER_WAIT] += now - self._counted_until
        self._counted_until = now

    def _move(self, seconds: float, source: str, target: str) -> None:
        seconds = min(max(0, seconds), self._seconds[source])
        self._seconds[source] -= seconds
        self._seconds[target] += seconds
