"""Keeps a proxy from timing out a response that has nothing to say yet."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import ClassVar

from starlette.datastructures import Headers
from starlette.types import Message, Scope, Send

from triptych.telemetry.requests import current_request

KEEP_ALIVE_SECONDS = 15
# A request that may yet be refused keeps its status for longer. Most proxies wait for 60 s.
MOST_QUIET_PERIODS = 3
KEEP_ALIVE_HEADER = "x-triptych-keep-alive"
UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class KeptAlive(ABC):
    """A response that sends `filler` after each silence, and its head before the first."""

    status: ClassVar[int]
    media_type: ClassVar[bytes]

    def __init__(self, send: Send, filler: str) -> None:
        self.has_begun = False
        self._send = send
        self._filler = filler.encode()
        self._written_at = time.monotonic()
        self._has_ended = False

    @abstractmethod
    async def forward(self, message: Message) -> None:
        """Takes the messages of an ordinary response, such as an error's."""

    async def keep_alive_during(self, responding: Awaitable[None]) -> None:
        filling = asyncio.create_task(self._fill_silences())
        try:
            await responding
        finally:
            filling.cancel()

    async def _fill_silences(self) -> None:
        request = current_request()
        while not self._has_ended:
            periods = (time.monotonic() - self._written_at) / KEEP_ALIVE_SECONDS
            if periods >= (1 if self.has_begun or request.is_admitted else MOST_QUIET_PERIODS):
                await self.write(self._filler)
            else:
                await asyncio.sleep(KEEP_ALIVE_SECONDS * (1 - periods % 1))

    async def write(self, body: bytes, is_last: bool = False) -> None:
        self._written_at, self._has_ended = time.monotonic(), is_last
        if not self.has_begun:
            self.has_begun = True
            headers = [(b"content-type", self.media_type), *UNBUFFERED]
            await self._send(
                {"type": "http.response.start", "status": self.status, "headers": headers}
            )
        await self._send(_body(body, is_last))


class EventStream(KeptAlive):
    """Server-sent events. Until it has begun, an error can still take its place."""

    status = 200
    media_type = b"text/event-stream; charset=utf-8"

    async def forward(self, message: Message) -> None:
        self._has_ended = True
        await self._send(message)


class LateJson(KeptAlive):
    """A JSON response for a caller that has asked for keep-alives.

    If one was needed, the status is 202, and the body has the real `status`, `headers` and `body`.
    """

    status = 202
    media_type = b"application/json"

    async def forward(self, message: Message) -> None:
        self._has_ended = True
        if not self.has_begun:
            await self._send(message)
        elif "status" in message:
            headers = {name.decode(): value.decode() for name, value in message["headers"]}
            opening = json.dumps({"status": message["status"], "headers": headers})[:-1]
            await self._send(_body(f'{opening}, "body": '.encode(), is_last=False))
        else:
            is_last = not message.get("more_body")
            await self._send(_body(message["body"] + b"}" * is_last, is_last))


async def send_whole(respond: Callable[[Send], Awaitable[None]], scope: Scope, send: Send) -> None:
    """Runs what makes and sends a JSON response, with keep-alives if its caller asked for them."""
    if KEEP_ALIVE_HEADER in Headers(scope=scope):
        late = LateJson(send, "\n")
        await late.keep_alive_during(respond(late.forward))
    else:
        await respond(send)


def _body(body: bytes, is_last: bool) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": not is_last}
