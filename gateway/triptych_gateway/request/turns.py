"""Paces a request's `n` answers, so that it cannot overload the workers by itself."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.outputs.answer import AnswerStream


class AnswerTurns:
    """The order in which one attempt's answers start: the first alone, then a few at a time.

    The first leaves the prompt in the workers' caches, where the others find it. An answer is
    starting from when its turn comes until decode has taken it over.
    """

    def __init__(self, most_starting: int, most_running: int) -> None:
        self.first_decode: WorkerClient | None = None  # the first worker to take an answer over
        self._may_run = asyncio.Semaphore(most_running)
        self._may_start = asyncio.Semaphore(1)
        self._turns_after_first = most_starting - 1
        self._starting: set[AnswerStream] = set()

    @asynccontextmanager
    async def take(self, answer: AnswerStream) -> AsyncIterator[None]:
        """Waits for the answer's turn. The block is the whole of the answer's work."""
        async with self._may_run:
            await self._may_start.acquire()
            self._starting.add(answer)
            yield
            # Not after an error, which ends the attempt: the next answer would start in vain.
            self._pass_on(answer)

    def reached_decode(self, answer: AnswerStream, worker: WorkerClient) -> None:
        self.first_decode = self.first_decode or worker
        self._pass_on(answer)

    def _pass_on(self, answer: AnswerStream) -> None:
        if answer in self._starting:
            self._starting.remove(answer)
            for _ in range(1 + self._turns_after_first):
                self._may_start.release()
            self._turns_after_first = 0
