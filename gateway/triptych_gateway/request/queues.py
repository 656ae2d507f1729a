"""Bounds what waits in the gateway, so that an overload is refused and not stored."""

from collections.abc import Iterator
from contextlib import contextmanager

from triptych import v1 as pb
from triptych.rpc.admission import QueueLimit, Reservation
from triptych.settings import Limits
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.request.generation import PreparedRequest


class RequestQueues:
    """The limits on the bytes that requests hold, and on the prompt tokens that are not read yet.

    Text and images have a token queue each, so that a flood of images turns no text away.
    """

    def __init__(self, limits: Limits, fleet: Fleet) -> None:
        def most_tokens() -> int:
            return limits.max_queued_tokens * max(1, fleet.count_healthy(pb.STAGE_PREFILL))

        self.memory = QueueLimit("bytes", "--max-queued-bytes", lambda: limits.max_queued_bytes)
        self._text = QueueLimit("tokens", "--max-queued-tokens", most_tokens)
        self._images = QueueLimit("tokens", "--max-queued-tokens", most_tokens)

    @contextmanager
    def admit(self, prepared: PreparedRequest) -> Iterator[Reservation]:
        """Reserves the prompt's tokens once for each answer, or raises `Overloaded`."""
        queue = self._images if prepared.images else self._text
        with queue.reserve() as tokens:
            tokens.add(len(prepared.prompt.token_ids) * len(prepared.samplings))
            yield tokens
