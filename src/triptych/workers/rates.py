"""Measures how fast a stage gets through its work while it has any."""

import math

# Work that was done this many busy seconds ago weighs about a third as much as the latest.
MEMORY_SECONDS = 10


class RecentRate:
    """Tokens for each second of work, lately, worked out from two counters that only grow.

    Idle time does not age it, so a stage that has rested still knows its speed when work comes.
    """

    def __init__(self) -> None:
        self._counted_tokens = self._counted_seconds = 0.0
        self._recent_tokens = self._recent_seconds = 0.0

    def update(self, total_tokens: float, total_seconds: float) -> float:
        """Returns the rate, or 0 until some work has been done."""
        new_tokens = total_tokens - self._counted_tokens
        new_seconds = total_seconds - self._counted_seconds
        if new_tokens > 0 and new_seconds > 0:  # or a batch is still running, and counts later
            kept = math.exp(-new_seconds / MEMORY_SECONDS)
            self._recent_tokens = self._recent_tokens * kept + new_tokens
            self._recent_seconds = self._recent_seconds * kept + new_seconds
            self._counted_tokens, self._counted_seconds = total_tokens, total_seconds
        return self._recent_tokens / self._recent_seconds if self._recent_seconds else 0
