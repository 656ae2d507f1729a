"""Lets a request run at the workers' pace, whatever its client's."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from triptych import v1 as pb
from triptych.errors import DeadlineExceeded, Unavailable

Send = Callable[[pb.GenerateResponse], None]

UNREAD_SECONDS = 300
MESSAGES_AT_A_STRETCH = 64  # of a backlog, after which other requests have their turn


class Outbox:
    """The messages of one request that its client has not read yet.

    A slow reader thus holds only its own answer, and no KV blocks or place in a queue.
    """

    def __init__(self) -> None:
        self._unread: deque[pb.GenerateResponse] = deque()
        self._changed = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None
        self._expired = False
        self._is_cut = False

    async def relay(
        self, produce: Callable[[Send], Coroutine[Any, Any, None]]
    ) -> AsyncGenerator[pb.GenerateResponse]:
        """Yields what `produce` sends, and then raises any error of its. Closing cancels it."""
        producing = asyncio.create_task(self._run(produce))
        try:
            while self._unread or not producing.done():
                if self._is_cut:
                    raise Unavailable("the server has stopped before the answer's end")
                if self._unread:
                    yield self._unread.popleft()
                    if len(self._unread) % MESSAGES_AT_A_STRETCH == MESSAGES_AT_A_STRETCH - 1:
                        await asyncio.sleep(0)
                else:
                    self._changed.clear()
                    await self._changed.wait()
            producing.result()
            if self._expired:
                raise DeadlineExceeded(f"the answer lay unread for {UNREAD_SECONDS} s")
        finally:
            producing.cancel()
            await asyncio.gather(producing, return_exceptions=True)
            del producing  # its error refers to this frame, and the cycle would keep the request
            if self._expiry:
                self._expiry.cancel()

    def cut(self) -> None:
        """End the relay with an error, which its client can tell from a broken connection."""
        self._is_cut = True
        self._changed.set()

    async def _run(self, produce: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        try:
            await produce(self._put)
        finally:
            self._changed.set()
            self._expiry = asyncio.get_running_loop().call_later(UNREAD_SECONDS, self._expire)

    def _put(self, response: pb.GenerateResponse) -> None:
        self._unread.append(response)
        self._changed.set()

    def _expire(self) -> None:
        self._expired = bool(self._unread)
        self._unread.clear()
