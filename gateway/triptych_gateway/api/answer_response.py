"""Sends an answer over HTTP, whole or as server-sent events. Each dialect supplies the JSON."""

from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import ClassVar, Generic, TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send

from triptych import v1 as pb
from triptych.telemetry.requests import current_request
from triptych_gateway.api.keep_alive import EventStream, send_whole
from triptych_gateway.api.stoppable import ErrorResponder, StoppableResponse

Piece = TypeVar("Piece")


class EventResponse(StoppableResponse, Generic[Piece]):
    """A response of server-sent events.

    Its status waits for the first piece or keep-alive, so that most failures get their own.
    """

    keep_alive_event: ClassVar[str] = ": keep-alive\n\n"
    last_event: ClassVar[str] = ""  # ends a stream, even one that failed

    def __init__(self, answer: AsyncGenerator[Piece], error_response: ErrorResponder) -> None:
        super().__init__()
        self._answer = answer
        self._error_response = error_response

    def _opening_events(self, first: Piece) -> str:
        """What a stream says before any of the answer."""
        return ""

    @abstractmethod
    def _answer_events(self, response: Piece) -> str:
        """What it says for one more piece of the answer, which may be nothing."""

    @abstractmethod
    def _error_events(self, error: Exception) -> str:
        """What it says of a failure that came after its status."""

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(send, self.keep_alive_event)
        await stream.keep_alive_during(self._stream(stream, scope, receive))

    async def _stream(self, stream: EventStream, scope: Scope, receive: Receive) -> None:
        ending = self.last_event
        async with aclosing(self._answer):
            try:
                first = await anext(self._answer)
                await stream.write(
                    (self._opening_events(first) + self._answer_events(first)).encode()
                )
                async for response in self._answer:
                    if events := self._answer_events(response):
                        await stream.write(events.encode())
            except Exception as error:
                if not stream.has_begun:
                    return await self._error_response(error)(scope, receive, stream.forward)
                ending = self._error_events(error) + ending
        return await stream.write(ending.encode(), is_last=True)


class AnswerResponse(EventResponse[pb.GenerateResponse]):
    """The HTTP response to a request for an answer, which is streamed or whole."""

    def __init__(
        self,
        answer: AsyncGenerator[pb.GenerateResponse],
        is_streamed: bool,
        error_response: ErrorResponder,
    ) -> None:
        super().__init__(answer, error_response)
        self._is_streamed = is_streamed
        # Not the caller's id: agents take two answers with one id for the same message.
        self._answer_id = current_request().own_id

    @abstractmethod
    async def _gather(self, first: pb.GenerateResponse) -> ASGIApp:
        """Reads the rest of the answer, and returns what sends it whole."""

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_streamed:
            await super()._respond(scope, receive, send)
        else:
            await send_whole(partial(self._send_whole, scope, receive), scope, send)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._answer):
            try:
                whole = await self._gather(await anext(self._answer))
            except Exception as error:
                whole = self._error_response(error)
        await whole(scope, receive, send)


def timings_json(last: pb.GenerateResponse) -> dict[str, float]:
    return {name: getattr(last.timings, name) for name in pb.Timings.DESCRIPTOR.fields_by_name}
