"""What happens around every call to one of our services: its id, token, limits, span and errors."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf import descriptor_pool
from opentelemetry.trace import SpanKind

from triptych.errors import InvalidRequest, TriptychError, Unauthenticated, drop_traceback
from triptych.rpc.error_details import to_status
from triptych.rpc.message_limits import parse_message
from triptych.rpc.security import is_authorised
from triptych.telemetry.requests import REQUEST_ID_HEADER, RequestRecord, current_request, serving
from triptych.telemetry.tracing import span

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
# The others are polls and housekeeping, each of which would start a trace of its own.
TRACED_METHODS = (
    "/Generate",
    "/Prepare",
    "/Embed",
    "/Encode",
    "/EncodeInPieces",
    "/Export",
    "/Prefill",
    "/Decode",
    "/Transfer",
)
Responder = Callable[[Context], Awaitable[Any]]


class CallInterceptor(grpc.aio.ServerInterceptor):
    """Wraps each of our own handlers. Health and reflection pass through untouched."""

    def __init__(self, token: str | None, token_flag: str, most_fields: int) -> None:
        # Takes the `authorization` header, and returns a `RequestRecord.caller_name`.
        self.identify: Callable[[str | None], str | None] = lambda header: (
            "" if is_authorised(header, token) else None
        )
        self._most_fields = most_fields
        self._refusal = f"send the server's {token_flag} as `authorization: Bearer ...`"
        self.on_end: Callable[[RequestRecord], None] = lambda record: None

    async def _refuse(self, context: Context) -> None:
        raise Unauthenticated(self._refusal)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        method = handler_call_details.method.removeprefix("/")
        if handler is None or not method.startswith("triptych."):
            return handler
        header = dict(handler_call_details.invocation_metadata).get("authorization")
        if (caller_name := self.identify(header)) is None:
            refuse = partial(self._serve, method, self._refuse)  # which reads no message
            return grpc.stream_unary_rpc_method_handler(refuse)

        described = descriptor_pool.Default().FindMethodByName(method.replace("/", "."))

        async def receive(context: Context) -> Any:
            """gRPC's own unary handlers would keep the message's bytes until the call ends."""
            data = await context.read()
            if isinstance(data, bytes):
                return await parse_message(data, described.input_type, self._most_fields)
            return None

        async def receive_all(context: Context) -> AsyncIterator[Any]:
            while (request := await receive(context)) is not None:
                yield request

        async def respond(context: Context) -> Any:
            current_request().caller_name = caller_name
            if handler.request_streaming:
                return await handler.stream_unary(receive_all(context), context)
            if (request := await receive(context)) is None:
                raise InvalidRequest("the call has no message")
            if not handler.response_streaming:
                return await handler.unary_unary(request, context)
            # Closed here and now on a cancel. Left to gRPC, it would wait for the collector.
            async with aclosing(handler.unary_stream(request, context)) as responses:
                async for response in responses:
                    await context.write(response)
            return None

        serve = partial(self._serve, method, respond)
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(serve, None, handler.response_serializer)

    async def _serve(self, method: str, respond: Responder, _: object, context: Context) -> Any:
        record = _record_for(method, context)
        # In a trailer, because a call whose headers have gone cannot be retried by gRPC's clients.
        context.set_trailing_metadata([(REQUEST_ID_HEADER, record.id)])
        try:
            with _traced(method, context), serving(record):
                return await _noting_faults(respond(context))
        except grpc.aio.BaseError:
            raise  # the caller has gone
        except Exception as error:
            drop_traceback(error)
            ours = error if isinstance(error, TriptychError) else TriptychError(repr(error))
            status = to_status(ours, record.id, record.cause)
        finally:
            self.on_end(record)
        # gRPC keeps the abort's exception in a cycle, so that must lead to nothing large.
        return await context.abort(*status)


def _record_for(method: str, context: Context) -> RequestRecord:
    """A worker logs the calls that it counts as requests by itself, when their work ends."""
    given_id = dict(iter(context.invocation_metadata() or ())).get(REQUEST_ID_HEADER, "")
    caller = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
    is_routine = ".GatewayService/" not in method or method.endswith("/Status")
    return RequestRecord(method, caller, str(given_id), is_routine)


def _traced(method: str, context: Context) -> AbstractContextManager[object]:
    if not method.endswith(TRACED_METHODS):
        return nullcontext()
    attributes = {"rpc.system.name": "grpc", "rpc.method": method}
    return span(method, attributes, SpanKind.SERVER, context.invocation_metadata() or ())


async def _noting_faults(responding: Awaitable[Any]) -> Any:
    try:
        return await responding
    except grpc.aio.BaseError:
        current_request().fail(asyncio.CancelledError())
        raise
    except Exception as error:
        if not isinstance(error, TriptychError):
            logger.exception("a call failed")
        raise
