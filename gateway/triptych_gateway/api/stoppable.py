"""HTTP responses whose work stops when their client leaves."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from triptych_gateway.api.keep_alive import send_whole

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
        async def respond(send: Send) -> None:
            response: Response
            try:
                response = await whole_json(await self._compute())
            except Exception as error:
                response = self._error_response(error)
            await response(scope, receive, send)

        await send_whole(respond, scope, send)


async def whole_json(document: dict[str, Any]) -> Response:
    """A long list is written an entry at a time, or it would hold up every other request."""
    pieces = []
    for name, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            entries = await asyncio.to_thread(list, map(dump_json, value))
            pieces.append(b"%b:[%b]" % (dump_json(name), b",".join(entries)))
        else:
            pieces.append(b"%b:%b" % (dump_json(name), dump_json(value)))
    return Response(b"{%b}" % b",".join(pieces), media_type="application/json")


def dump_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


async def _wait_for(receive: Receive) -> None:
    await receive()
