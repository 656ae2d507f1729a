"""What the stages of one attempt share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from triptych import v1 as pb
from triptych.rpc.tasks import BackgroundTasks
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.outputs.answer import AnswerStream
from triptych_gateway.request.generation import PreparedRequest
from triptych_gateway.request.queues import Admission
from triptych_gateway.request.stats import RequestStats
from triptych_gateway.request.turns import AnswerTurns
from triptych_gateway.routing.placement import Placement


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
        capabilities = self.placement.group.decode_info.capabilities
        return capabilities.handoff_kind == pb.HANDOFF_KIND_RENDEZVOUS

    @cached_property
    def turns(self) -> AnswerTurns:
        most_running = len(self.answers)
        if self.meets_at_rendezvous:  # there, each answer holds its own copy of the prompt's KV
            pool_tokens = self.placement.group.decode_info.capabilities.pool_tokens
            most_running = max(1, pool_tokens // len(self.prompt.token_ids))
        return AnswerTurns(self.request.admission.most_starting, most_running)

    def remember_cached(
        self, worker: WorkerClient, answer: AnswerStream, generated: Sequence[int] = ()
    ) -> None:
        """Only for the first answer, since it hashes the whole prompt on the event loop."""
        if answer is self.answers[0]:
            self.placement.remember_cached(worker, generated)
