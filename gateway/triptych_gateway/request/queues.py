"""Bounds what waits in the gateway, so that an overload is refused and not stored."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from triptych import v1 as pb
from triptych.rpc.admission import QueueLimit, Reservation, Tally
from triptych.settings import Limits
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.request.fairness import FairStarts
from triptych_gateway.request.generation import PreparedRequest
from triptych_gateway.siblings import Siblings


@dataclass(frozen=True)
class Admission:
    """A request's place in a token queue, which has room for some of its answers at a time."""

    queued_tokens: Reservation
    most_starting: int  # how many answers may be on their way to decode at once
    turn: ExitStack  # holds its place in its caller's window, until decode has it


class RequestQueues:
    """The limits on the bytes that requests hold, and on the prompt tokens that are not read yet.

    Text and images have a token queue each, so that a flood of images turns no text away.
    """

    def __init__(self, limits: Limits, fleet: Fleet, siblings: Siblings | None) -> None:
        self._limits = limits
        self._fleet = fleet
        self.starts = FairStarts(fleet)

        def tally(name: str) -> Tally | None:
            return siblings.tally(name) if siblings else None

        self.memory = QueueLimit(
            "bytes", "--max-queued-bytes", lambda: limits.max_queued_bytes, tally("bytes")
        )
        self._text = QueueLimit("tokens", "--max-queued-tokens", self.most_tokens, tally("text"))
        self._images = QueueLimit(
            "tokens", "--max-queued-tokens", self.most_tokens, tally("images")
        )

    @contextmanager
    def admit(self, prepared: PreparedRequest) -> Iterator[Admission]:
        """Reserves the prompt's tokens for each answer that starts, or raises `Overloaded`."""
        prompt_tokens = len(prepared.prompt.token_ids)
        answers_that_fit = max(1, min(self._tokens_by_worker()) // 2 // prompt_tokens)
        most_starting = min(len(prepared.samplings), answers_that_fit)
        queue = self._images if prepared.images else self._text
        with queue.reserve() as tokens, ExitStack() as turn:
            tokens.add_leaving_room(prompt_tokens * most_starting)
            yield Admission(tokens, most_starting, turn)

    def most_tokens(self) -> int:
        return sum(self._tokens_by_worker())

    def _tokens_by_worker(self) -> list[int]:
        """The tokens that may wait for each prefill worker, or for the first that will come."""
        pools = self._fleet.pool_tokens(pb.STAGE_PREFILL) or [0]
        return [self._limits.queued_tokens(pool_tokens) for pool_tokens in pools]
