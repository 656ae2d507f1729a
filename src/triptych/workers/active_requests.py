"""Counts a worker's requests, and tells the gateways as the count changes."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from triptych import v1 as pb
from triptych.telemetry.work import WorkClock

REPORT_SECONDS = 0.1  # the least time between two reports to one gateway


class StageCall(NamedTuple):
    """One of a request's calls. It has one for each stage and answer."""

    stage: "pb.Stage.ValueType"
    request_id: str
    work: WorkClock


class ActiveRequests:
    """The calls in progress, from every caller."""

    def __init__(self) -> None:
        self.calls: set[StageCall] = set()
        self._changed = asyncio.Event()

    @contextmanager
    def one_more(self, call: StageCall) -> Iterator[None]:
        self.calls.add(call)
        self._announce()
        try:
            yield
        finally:
            self.calls.remove(call)
            self._announce()

    def load(self) -> pb.Load:
        calls = list(self.calls)  # at once, since the metrics' thread asks too
        stages = [
            pb.StageRequests(stage=stage, **_count([each for each in calls if each.stage == stage]))
            for stage in sorted({each.stage for each in calls})
        ]
        whole = _count(calls)
        return pb.Load(
            active_requests=whole["active"], waiting_requests=whole["waiting"], requests=stages
        )

    async def watch(self) -> AsyncIterator[int]:
        """Yield the number of calls now, and after each change. An idle worker sends nothing."""
        while True:
            changed = self._changed
            yield len(self.calls)
            await asyncio.sleep(REPORT_SECONDS)
            await changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()  # a new one, so that no watcher clears another's


def _count(calls: list[StageCall]) -> dict[str, int]:
    active = {call.request_id for call in calls}
    served = {call.request_id for call in calls if not call.work.is_waiting}
    return {"active": len(active), "waiting": len(active - served)}
