"""Works out how much waits for this encoder."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from triptych import v1 as pb
from triptych.memory.allocator import Allocator
from triptych.telemetry.work import BusyClock
from triptych.workers.rates import RecentRate


class Queue(Enum):
    """What a request's images wait for, before they reach the batcher."""

    POOL = auto()
    PIXELS = auto()


class EncoderBacklog:
    """The image tokens that wait for an encoder, and its rate.

    The rate covers decoding and resizing too, since those can be slower than the tower.
    """

    def __init__(self, allocator: Allocator) -> None:
        self.clock = BusyClock()  # runs while pixels are prepared or encoded
        self._allocator = allocator
        self._rate = RecentRate()
        self._queued_rows: Counter[Queue] = Counter()

    @contextmanager
    def waiting(self, queue: Queue, rows: int) -> Iterator[None]:
        self._queued_rows[queue] += rows
        try:
            yield
        finally:
            self._queued_rows[queue] -= rows

    def measure(self, rows_in_batcher: int, rows_encoded: int) -> pb.Backlog:
        unfinished = self._queued_rows[Queue.PIXELS] + rows_in_batcher
        # A pool that is full of finished embeddings waits for prefill, and so does its queue.
        own_share = min(1, unfinished / max(1, self._allocator.used))
        return pb.Backlog(
            stage=pb.STAGE_ENCODER,
            tokens=unfinished + self._queued_rows[Queue.POOL] * own_share,
            tokens_per_second=self._rate.update(rows_encoded, self.clock.seconds),
        )
