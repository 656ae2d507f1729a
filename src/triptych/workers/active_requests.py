"""Counts a worker's requests, and tells the gateways as the count changes."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

REPORT_SECONDS = 0.1  # the least time between two reports to one gateway


class ActiveRequests:
    """The number of requests in progress, from every caller."""

    def __init__(self) -> None:
        self.count = 0
        self._changed = asyncio.Event()

    @contextmanager
    def one_more(self) -> Iterator[None]:
        self._add(1)
        try:
            yield
        finally:
            self._add(-1)

    async def watch(self) -> AsyncIterator[int]:
        """Yield the count now, and again after each change. An idle worker sends nothing."""
        while True:
            changed = self._changed
            yield self.count
            await asyncio.sleep(REPORT_SECONDS)
            await changed.wait()

    def _add(self, change: int) -> None:
        self.count += change
        self._changed.set()
        self._changed = asyncio.Event()  # a new one, so that no watcher clears another's
