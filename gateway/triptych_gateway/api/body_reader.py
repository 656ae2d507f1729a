"""Takes in an HTTP request's body, within the limits."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from triptych.errors import InvalidRequest
from triptych.rpc.admission import QueueLimit, Reservation
from triptych.settings import Limits

Parsed = TypeVar("Parsed")

SMALL_BODY_BYTES = 2**20  # always read, so that a flood of images turns no text away


class BodyReader:
    """A reader that counts each body against the gateway's memory, and parses it off the loop."""

    def __init__(self, limits: Limits, memory: QueueLimit) -> None:
        self._limits = limits
        self._memory = memory

    async def read(self, request: Request, parse: Callable[[bytes, Limits], Parsed]) -> Parsed:
        with self._memory.reserve() as memory:
            body = await _receive(request, self._limits.max_request_bytes, memory)
            return await asyncio.to_thread(parse, body, self._limits)


async def _receive(request: Request, limit: int, memory: Reservation) -> bytes:
    too_large = HTTPException(413, f"the body is over the limit of {limit} (--max-request-bytes)")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
            if len(body) > SMALL_BODY_BYTES:
                memory.add(len(chunk))
    except ClientDisconnect:
        raise InvalidRequest("the body was cut short") from None
    return bytes(body)
