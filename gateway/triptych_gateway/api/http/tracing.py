"""The server span of an HTTP request."""

from collections.abc import Collection

from opentelemetry.trace import SpanKind, StatusCode
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.telemetry.tracing import span


class TracingMiddleware:
    """Middleware that traces some paths. Health checks and scrapes would each start a trace."""

    def __init__(self, app: ASGIApp, paths: Collection[str]) -> None:
        self._app = app
        self._paths = paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path not in self._paths or scope.get("method") != "POST":
            return await self._app(scope, receive, send)

        async def noting_status(message: Message) -> None:
            if status := message.get("status"):
                current.set_attribute("http.response.status_code", status)
                if status >= 500:
                    current.set_status(StatusCode.ERROR)
            await send(message)

        attributes = {"http.request.method": "POST", "http.route": path}
        headers = Headers(scope=scope).items()
        with span(f"POST {path}", attributes, SpanKind.SERVER, headers) as current:
            return await self._app(scope, receive, noting_status)
