"""Finds out when an answer has fallen into a loop, as vLLM's `repetition_detection` does."""

import numpy as np

from triptych import v1 as pb
from triptych.errors import InvalidRequest


def check_repetition_detection(wanted: pb.RepetitionDetection) -> None:
    if not 0 <= wanted.min_pattern_size <= wanted.max_pattern_size:
        raise InvalidRequest(
            "repetition_detection's min_pattern_size must be from 0 to its max_pattern_size"
        )
    if wanted.max_pattern_size and wanted.min_count < 2:
        raise InvalidRequest("repetition_detection's min_count must be at least 2")


class LoopDetector:
    """Watches one answer. For each size of pattern, it counts how long that has been repeating."""

    def __init__(self, wanted: pb.RepetitionDetection, max_tokens: int) -> None:
        longest = min(wanted.max_pattern_size, max_tokens // wanted.min_count)
        self._sizes = np.arange(max(wanted.min_pattern_size, 1), longest + 1)
        self._needed = self._sizes * (wanted.min_count - 1)
        self._repeated = np.zeros_like(self._sizes)
        self._latest = np.full(longest + 1, -1)  # the newest first

    def push(self, token_id: int) -> bool:
        """Takes the next token, and returns whether the answer now ends in a loop."""
        self._latest[1:] = self._latest[:-1]
        self._latest[0] = token_id
        self._repeated = (self._repeated + 1) * (self._latest[self._sizes] == token_id)
        return bool((self._repeated >= self._needed).any())
