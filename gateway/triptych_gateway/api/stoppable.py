"""HTTP responses whose work stops when their client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

# Puts an error in one dialect's shape.
ErrorResponder = Callable[[Exception], Response]


class StoppableResponse(Response, ABC):
    """A response that does its work while it is being sent, and is cancelled by a disconnect."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as group:
            responding = group.create_task(self._respond(scope, receive, send))
            # The body has been read, so the only message left is the disconnect.
            leaving = group.create_task(_wait_for(receive))
            responding.add_done_callback(lambda _: leaving.cancel())
            leaving.add_done_callback(lambda _: responding.cancel())

    @abstractmethod
    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Does the work, and sends its result or its error."""


class ComputedResponse(StoppableResponse):
    """A JSON document that takes time to make, as when images must be fetched for it."""

    def __init__(
        self, compute: Callable[[], Awaitable[dict[str, Any]]], error_response: ErrorResponder
    ) -> None:
        super().__init__()
        self._compute = compute
        self._error_response = error_response

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response
        try:
            response = JSONResponse(await self._compute())
        except Exception as error:
            response = self._error_response(error)
        await response(scope, receive, send)


async def _wait_for(receive: Receive) -> None:
    await receive()
