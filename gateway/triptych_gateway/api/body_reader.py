"""Takes in an HTTP request's body, within the limits."""

import asyncio
import io
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from triptych.errors import InvalidRequest
from triptych.rpc.admission import QueueLimit, Reservation
from triptych.settings import MIB, FrontSettings, Limits
from triptych_gateway.api.json_body import RefusedBody

Parsed = TypeVar("Parsed")

SMALL_BODY_BYTES = MIB  # always read, so that a flood of images turns no text away


class BodyReader:
    """A reader that counts each body against the gateway's memory, and parses it off the loop."""

    def __init__(
        self,
        settings: FrontSettings,
        memory: QueueLimit,
        check_model: Callable[[str | None], Awaitable[object]],
    ) -> None:
        self._check_model = check_model
        self._settings = settings
        self._memory = memory
        # Parsing takes several times a body's size, and holds the GIL, so two at once gain nothing.
        self._parsing_large = asyncio.Lock()

    async def read(self, request: Request, parse: Callable[[bytes, Limits], Parsed]) -> Parsed:
        with self._memory.reserve() as memory:
            body = await self._receive(request, memory)
            async with self._parsing_large if len(body) > SMALL_BODY_BYTES else nullcontext():
                try:
                    return await asyncio.to_thread(parse, body, self._settings)
                except RefusedBody as error:
                    await self._check_model(error.model)
                    raise

    async def _receive(self, request: Request, memory: Reservation) -> bytes:
        """The deadline is for each MiB, so a slow link succeeds and a trickle does not."""
        if (encoding := request.headers.get("content-encoding", "").lower()) not in (
            "",
            "identity",
        ):
            reason = f"Content-Encoding {encoding[:50]!r} is not supported; send the body as it is"
            raise HTTPException(415, reason, {"accept-encoding": "identity"})
        self._check_size(int(request.headers.get("content-length", 0)))
        seconds = self._settings.upload_timeout_seconds
        body = io.BytesIO()  # which, unlike a bytearray, becomes bytes without a copy
        try:
            async with asyncio.timeout(seconds) as deadline:
                async for chunk in request.stream():
                    whole_mibs = body.tell() // MIB
                    body.write(chunk)
                    size = body.tell()
                    self._check_size(size)
                    if size > SMALL_BODY_BYTES:
                        memory.add(len(chunk))
                    if size // MIB > whole_mibs:
                        deadline.reschedule(asyncio.get_running_loop().time() + seconds)
        except ClientDisconnect:
            raise InvalidRequest("the body was cut short") from None
        except TimeoutError:
            reason = f"under 1 MiB of the body came in {seconds:g} s (--upload-timeout-seconds)"
            raise HTTPException(408, reason, {"connection": "close"}) from None
        return body.getvalue()

    def _check_size(self, size: int) -> None:
        limit = self._settings.max_request_bytes
        if size > limit:
            raise HTTPException(413, f"the body is over the limit of {limit} (--max-request-bytes)")


def as_it_is(body: bytes, limits: Limits) -> bytes:
    return body
