"""What happens around every call to one of our services: the token, the span and the errors."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from typing import Any

import grpc
from opentelemetry.trace import SpanKind

from triptych.errors import TriptychError, Unauthenticated
from triptych.rpc.error_details import to_status
from triptych.rpc.security import is_authorised
from triptych.telemetry.tracing import span

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
# The others are polls and housekeeping, each of which would start a trace of its own.
TRACED_METHODS = (
    "/Generate",
    "/Prepare",
    "/Embed",
    "/Encode",
    "/Export",
    "/Prefill",
    "/Decode",
    "/Transfer",
)


class CallInterceptor(grpc.aio.ServerInterceptor):
    """Wraps each of our own handlers. Health and reflection pass through untouched."""

    def __init__(self, token: str | None, token_flag: str) -> None:
        self._token = token
        self._refusal = f"send the server's {token_flag} as `authorization: Bearer ...`"

    async def _refuse(self, requests: Any, context: Context) -> None:
        await context.abort(*to_status(Unauthenticated(self._refusal)))

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        method = handler_call_details.method.removeprefix("/")
        if handler is None or not method.startswith("triptych."):
            return handler
        header = dict(handler_call_details.invocation_metadata).get("authorization")
        if not is_authorised(header, self._token):
            return grpc.stream_unary_rpc_method_handler(self._refuse)  # which reads no message

        async def unary(request: Any, context: Context) -> Any:
            async with _handling(method, context):
                return await handler.unary_unary(request, context)

        async def stream(request: Any, context: Context) -> None:
            # Closed here and now on a cancel. Left to gRPC, it would wait for the collector.
            responses = aclosing(handler.unary_stream(request, context))
            async with _handling(method, context), responses as messages:
                async for message in messages:
                    await context.write(message)

        codecs = handler.request_deserializer, handler.response_serializer
        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, *codecs)
        return grpc.unary_unary_rpc_method_handler(unary, *codecs)


@asynccontextmanager
async def _handling(method: str, context: Context) -> AsyncIterator[None]:
    attributes = {"rpc.system.name": "grpc", "rpc.method": method}
    traced = span(method, attributes, SpanKind.SERVER, context.invocation_metadata() or ())
    try:
        with traced if method.endswith(TRACED_METHODS) else nullcontext():
            yield
    except TriptychError as error:
        await context.abort(*to_status(error))
    except grpc.aio.BaseError:
        raise  # the caller has gone
    except Exception as error:
        logger.exception("a call failed")
        await context.abort(*to_status(TriptychError(repr(error))))
