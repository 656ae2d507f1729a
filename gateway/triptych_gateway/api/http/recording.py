"""Gives each HTTP request its id, its span and its line in the log."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext

from opentelemetry.trace import INVALID_SPAN, SpanKind, StatusCode
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.telemetry.requests import REQUEST_ID_HEADER, RequestRecord, serving
from triptych.telemetry.tracing import span

ID_HEADERS = (REQUEST_ID_HEADER, "request-id")  # Anthropic's clients read the second


class RecordingMiddleware:
    """The outermost layer, so that even a crash's reply has an id."""

    def __init__(self, app: ASGIApp, on_end: Callable[[RequestRecord], None]) -> None:
        self._app = app
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, method, path = Headers(scope=scope), scope["method"], scope["path"]
        # Health checks, scrapes and the page's polls would drown the requests.
        is_poll = method != "POST" or path == "/rpc/Status"
        caller, _ = scope["client"] or ("", 0)
        given_id = headers.get(REQUEST_ID_HEADER, "")
        record = RequestRecord(f"{method} {path[:100]}", caller, given_id, is_routine=is_poll)
        has_ended = False

        async def send_with_id(message: Message) -> None:
            nonlocal has_ended
            if status := message.get("status"):
                record.http_status = status
                record.is_routine &= not 400 <= status < 500
                ids = [(name.encode(), record.id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            has_ended = not (status or message.get("more_body"))
            await send(message)

        attributes = {"http.request.method": method}
        traced = span(method, attributes, SpanKind.SERVER, headers.items())
        try:
            with nullcontext(INVALID_SPAN) if is_poll else traced as current, serving(record):
                await self._app(scope, receive, send_with_id)
                if not has_ended:
                    record.fail(asyncio.CancelledError())
                if route := scope.get("route"):  # any other path is a stranger's text
                    current.update_name(f"{method} {route.path}")
                    current.set_attribute("http.route", route.path)
                if record.http_status:
                    current.set_attribute("http.response.status_code", record.http_status)
                if (record.http_status or 0) >= 500:
                    current.set_status(StatusCode.ERROR, record.cause)
        finally:
            self._on_end(record)
