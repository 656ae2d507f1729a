"""Calls the gateway at its URL, which may be a reverse proxy's."""

import base64
import json
import math
import ssl
import time
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2
from google.protobuf.message import DecodeError

from triptych import v1 as pb
from triptych.errors import (
    ConnectionFailed,
    DeadlineExceeded,
    Overloaded,
    StartupError,
    TriptychError,
    Unavailable,
)
from triptych.rpc.security import Metadata, Tls

CONNECT_SECONDS = 10
SILENCE_SECONDS = 120  # the gateway sends a keep-alive well within this


class HttpTransport:
    """As `GrpcTransport`, by the gateway's `/rpc` routes."""

    def __init__(self, url: str, timeout: float | None, tls: Tls | None) -> None:
        self._timeout = timeout
        self._http = httpx2.Client(**http_options(url, tls))

    def call(self, method: str, request: Any, metadata: Metadata) -> Generator[Any]:
        call = HttpCall(method, request, metadata, self._timeout)
        with call.running(), self._http.stream(**call.options) as reply:
            if not _is_event_stream(reply):
                reply.read()
                raise reply_error(reply)
            for line in reply.iter_lines():
                yield from call.read(line)

    def close(self) -> None:
        self._http.close()


class AsyncHttpTransport:
    """The asyncio version of `HttpTransport`."""

    def __init__(self, url: str, timeout: float | None, tls: Tls | None) -> None:
        self._timeout = timeout
        unlimited = httpx2.Limits(max_connections=None)
        self._http = httpx2.AsyncClient(**http_options(url, tls), limits=unlimited)

    async def call(self, method: str, request: Any, metadata: Metadata) -> AsyncGenerator[Any]:
        call = HttpCall(method, request, metadata, self._timeout)
        with call.running():
            async with self._http.stream(**call.options) as reply:
                if not _is_event_stream(reply):
                    await reply.aread()
                    raise reply_error(reply)
                async for line in reply.aiter_lines():
                    for response in call.read(line):
                        yield response

    async def close(self) -> None:
        await self._http.aclose()


class HttpCall:
    """One call's request, and the reading of its events."""

    def __init__(
        self, method: str, request: Any, metadata: Metadata, timeout: float | None
    ) -> None:
        self.options: dict[str, Any] = {
            "method": "POST",
            "url": f"/rpc/{method}",
            "content": request.SerializeToString(),
            "headers": {"content-type": "application/x-protobuf", **dict(metadata)},
            "timeout": httpx2.Timeout(timeout or SILENCE_SECONDS, connect=CONNECT_SECONDS),
        }
        self._response_type = getattr(pb, f"{method}Response")
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._has_ended = False

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except httpx2.RequestError as error:
            self._check_deadline()
            raise ConnectionFailed(str(error) or type(error).__name__) from None
        if not self._has_ended:
            raise Unavailable("the connection broke before the answer's end")

    def read(self, line: str) -> Iterator[Any]:
        self._check_deadline()
        name, _, data = line.partition(": ")
        if name != "data":
            return
        self._has_ended = data == "[DONE]"
        with suppress(ValueError, DecodeError):  # a line that was cut, after which no end comes
            if data.startswith("{"):
                raise _gateway_error(json.loads(data)["error"])
            if not self._has_ended:
                yield self._response_type.FromString(base64.b64decode(data))

    def _check_deadline(self) -> None:
        if time.monotonic() >= self._deadline:
            raise DeadlineExceeded("the call's timeout has passed")


def http_options(url: str, tls: Tls | None) -> dict[str, Any]:
    """The arguments of an HTTP client for the gateway at this URL."""
    if url.startswith("http://") and tls:
        raise StartupError("with settings for TLS, the gateway's URL must begin with https://")
    try:
        base_url = httpx2.URL(url.rstrip("/").removesuffix("/v1"))
    except httpx2.InvalidURL as error:
        raise StartupError(f"the gateway's URL is not valid: {error}") from None
    return {
        "base_url": base_url,
        "verify": _tls_context(tls or Tls()) if base_url.scheme == "https" else False,
        "trust_env": False,  # a proxy set for model downloads must not carry these
    }


def reply_error(reply: httpx2.Response) -> TriptychError:
    """The error that a reply stands for, which is the gateway's own or else a proxy's."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        error = _gateway_error(reply.json()["error"])
        if (
            isinstance(error, Overloaded)
            and (wait := reply.headers.get("retry-after", "")).isdigit()
        ):
            error.retry_after_seconds = int(wait)
        return error
    if reply.status_code == 413:
        size = int(reply.request.headers["content-length"]) / 1e6
        return Unavailable(
            f"a proxy in front of the gateway refused the request's {size:.1f} MB (HTTP 413); "
            "raise its limit, which in nginx is client_max_body_size"
        )
    return Unavailable(
        f"a proxy or another server answered in the gateway's place, with HTTP {reply.status_code}"
    )


def _gateway_error(fields: dict[str, str]) -> TriptychError:
    code = fields["code"].upper().replace("CONTEXT_LENGTH_EXCEEDED", "INVALID_ARGUMENT")
    error = TriptychError.with_code(code, fields["message"])
    error.request_id = fields.get("request_id", "")
    return error


def _is_event_stream(reply: httpx2.Response) -> bool:
    return reply.is_success and "text/event-stream" in reply.headers.get("content-type", "")


def _tls_context(tls: Tls) -> ssl.SSLContext:
    tls.credentials()  # checks the files
    try:
        context = ssl.create_default_context(cafile=tls.ca and str(tls.ca))
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except ssl.SSLError as error:
        raise StartupError(f"the TLS authority, certificate or key is wrong: {error}") from None
    return context
