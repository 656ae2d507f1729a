"""Decides how many requests to have in flight.

A decode worker gets faster with every answer that it runs at once, until it is full, whereas
requests that wait for a stage only delay other users. So the limit is the number of our requests
that are being decoded, plus a short queue from which the earlier stages fill their batches.
"""

import math
from collections import deque
from typing import Any

# The queue holds so many seconds of work, within bounds for each encoder and prefill worker. The
# upper one is enough to fill their batches, and keeps the wait on a fast stack much shorter.
QUEUE_SECONDS = 8.0
LEAST_QUEUED_PER_WORKER = 3
MOST_QUEUED_PER_WORKER = 32
RATE_SECONDS = 15.0
PROBE_SECONDS = 4.0  # after a refusal, the ceiling rises once in this time
PROBE_FACTOR = 1.1


class Pacer:
    """The limit on requests in flight, worked out from the workers' loads and their refusals."""

    def __init__(self, most: int) -> None:
        self.in_flight = 0
        self._most = most
        self._wanted = 1
        self._ceiling = most
        self._ceiling_set_at = -math.inf
        self._paused_until = -math.inf
        self._answered = 0
        self._started: deque[tuple[float, int]] = deque()  # how many had reached decode, and when

    def has_room(self, now: float) -> bool:
        return now >= self._paused_until and self.in_flight < min(self._wanted, self._ceiling)

    def observe(self, workers: list[dict[str, Any]], now: float) -> None:
        """Take in the workers of a `/status`."""
        workers = [worker for worker in workers if worker["healthy"]]
        decoding = self._own_decoding(workers)
        rate = self._start_rate(self._answered + decoding, now)
        early_workers = sum(worker["role"] != "decode" for worker in workers)
        queue = min(math.ceil(rate * QUEUE_SECONDS), MOST_QUEUED_PER_WORKER * early_workers)
        self._wanted = decoding + max(queue, LEAST_QUEUED_PER_WORKER * early_workers)
        if now - self._ceiling_set_at >= PROBE_SECONDS:
            self._ceiling = min(self._most, math.ceil(self._ceiling * PROBE_FACTOR))
            self._ceiling_set_at = now

    def count_answer(self) -> None:
        self._answered += 1
        self._paused_until = -math.inf  # that request has made room for another

    def count_refusal(self, retry_after: float, now: float) -> None:
        """The stack had room for no more than the others that are in flight."""
        self._ceiling = max(1, min(self._ceiling, self.in_flight))
        self._ceiling_set_at = now
        self._paused_until = now + retry_after

    def _own_decoding(self, workers: list[dict[str, Any]]) -> int:
        """The loads count other users too, so whatever is queued is taken to be ours."""
        decoders = {each["address"]: each for each in workers if each["role"] == "decode"}
        waiting = sum(each["waiting_requests"] for each in decoders.values())
        decoding = sum(each["active_requests"] for each in decoders.values()) - waiting
        before_decode = {"encoder": 0, "prefill": 0}
        for worker in workers:
            if worker["address"] not in decoders:
                before_decode[worker["role"]] += worker["active_requests"]
        # A request can be at an encoder and at prefill at once, so the two are not added.
        queued = waiting + max(before_decode.values())
        return max(0, min(int(decoding), self.in_flight - int(queued)))

    def _start_rate(self, started: int, now: float) -> float:
        self._started.append((now, started))
        while now - self._started[0][0] > RATE_SECONDS:
            self._started.popleft()
        then, started_then = self._started[0]
        return (started - started_then) / max(now - then, 1)
