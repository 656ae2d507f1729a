"""Feeds a request's many prompts into the queues a few at a time, so that they never fill one."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack

from triptych_gateway.request.fairness import StartWindow

PREPARED_AHEAD = 8
MOST_RUNNING = 256
QUEUE_SHARE = 8  # one request takes at most this part of the queue, unless one prompt is longer


class PromptWindow:
    """One request's turns. Hold `preparing` from before a prompt is built until it has entered."""

    def __init__(self, queue_tokens: Callable[[], int]) -> None:
        self.preparing = asyncio.Semaphore(PREPARED_AHEAD)
        self.entered = 0
        self._queue_tokens = queue_tokens
        self._window = StartWindow()

    async def enter(self, tokens: int, held: ExitStack) -> None:
        size = max(1, self._queue_tokens() // QUEUE_SHARE)
        await self._window.enter(min(max(tokens, size // MOST_RUNNING), size), lambda: size, held)
        self.entered += 1
