"""What the stages of one attempt share."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property

from triptych import v1 as pb
from triptych.rpc.tasks import BackgroundTasks
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.outputs.answer import AnswerStream
from triptych_gateway.request.generation import PreparedRequest
from triptych_gateway.request.queues import Admission
from triptych_gateway.request.stats import RequestStats
from triptych_gateway.routing.placement import Placement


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


@dataclass(frozen=True)
class ActiveRequest:
    """An admitted request, with all that lasts from one attempt to the next."""

    prepared: PreparedRequest
    answers: list[AnswerStream]
    stats: RequestStats
    admission: Admission
    tasks: BackgroundTasks  # for clean-ups, which must go on when the request is cancelled


@dataclass(frozen=True)
class Attempt:
    """One try at carrying a request's unfinished answers to their ends."""

    request: ActiveRequest
    answers: list[AnswerStream]  # those that were unfinished when it began
    placement: Placement
    is_first: bool
    on_progress: Callable[[], None]  # called when an answer has reached decode

    @property
    def prompt(self) -> pb.Prompt:
        return self.request.prepared.prompt

    @property
    def stats(self) -> RequestStats:
        return self.request.stats

    @property
    def meets_at_rendezvous(self) -> bool:
        """Whether prefill and decode must be called at once, in place of passing a ticket."""
        capabilities = self.placement.group.leader.capabilities
        return capabilities.handoff_kind == pb.HANDOFF_KIND_RENDEZVOUS

    @cached_property
    def turns(self) -> AnswerTurns:
        most_running = len(self.answers)
        if self.meets_at_rendezvous:  # there, each answer holds its own copy of the prompt's KV
            pool_tokens = self.placement.group.leader.capabilities.pool_tokens
            most_running = max(1, pool_tokens // len(self.prompt.token_ids))
        return AnswerTurns(self.request.admission.most_starting, most_running)

    def remember_cached(
        self, worker: WorkerClient, answer: AnswerStream, generated: Sequence[int] = ()
    ) -> None:
        """Only for the first answer, since it hashes the whole prompt on the event loop."""
        if answer is self.answers[0]:
            self.placement.remember_cached(worker, generated)
