"""Sends an answer over HTTP, whole or as server-sent events. Each dialect supplies the JSON."""

from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych import v1 as pb
from triptych_gateway.api.stoppable import ErrorResponder, StoppableResponse

EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class AnswerResponse(StoppableResponse):
    """The HTTP response to a request for an answer.

    Its status waits for the first token, so that most failures get their own.
    """

    last_event: ClassVar[str] = ""  # ends a stream, even one that failed

    def __init__(
        self,
        answer: AsyncGenerator[pb.GenerateResponse],
        is_streamed: bool,
        error_response: ErrorResponder,
    ) -> None:
        super().__init__()
        self._answer = answer
        self._is_streamed = is_streamed
        self._error_response = error_response

    @abstractmethod
    async def _gather(self, first: pb.GenerateResponse) -> ASGIApp:
        """Reads the rest of the answer, and returns what sends it whole."""

    @abstractmethod
    def _opening_events(self, first: pb.GenerateResponse) -> str:
        """What a stream says before any of the answer."""

    @abstractmethod
    def _answer_events(self, response: pb.GenerateResponse) -> str:
        """What it says for one more piece of the answer, which may be nothing."""

    @abstractmethod
    def _error_events(self, error: Exception) -> str:
        """What it says of a failure that came after its status."""

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._answer):
            try:
                first = await anext(self._answer)
                whole = None if self._is_streamed else await self._gather(first)
            except Exception as error:
                await self._error_response(error)(scope, receive, send)
                return
            if whole:
                await whole(scope, receive, send)
            else:
                await self._stream(first, send)

    async def _stream(self, first: pb.GenerateResponse, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(EVENT_HEADERS)})
        await send(_chunk(self._opening_events(first) + self._answer_events(first)))
        try:
            async for response in self._answer:
                if events := self._answer_events(response):
                    await send(_chunk(events))
        except Exception as error:
            await send(_chunk(self._error_events(error)))
        await send({"type": "http.response.body", "body": self.last_event.encode()})


def _chunk(events: str) -> Message:
    return {"type": "http.response.body", "body": events.encode(), "more_body": True}
