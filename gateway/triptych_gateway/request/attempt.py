"""What the stages of one attempt share."""

from collections.abc import Callable
from dataclasses import dataclass

from triptych import v1 as pb
from triptych.rpc.admission import Reservation
from triptych.rpc.tasks import BackgroundTasks
from triptych_gateway.outputs.answer import AnswerStream
from triptych_gateway.request.generation import PreparedRequest
from triptych_gateway.request.stats import RequestStats
from triptych_gateway.routing.placement import Placement


@dataclass(frozen=True)
class ActiveRequest:
    """An admitted request, with all that lasts from one attempt to the next."""

    prepared: PreparedRequest
    answers: list[AnswerStream]
    stats: RequestStats
    queued_tokens: Reservation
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
