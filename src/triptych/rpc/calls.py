"""Calls to other services."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import grpc

from triptych.errors import InvalidRequest, TriptychError
from triptych.rpc.security import Tls

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # a proxy set for model downloads must not carry these
    # A restarted worker should rejoin at once; gRPC's own back-off grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]


def open_channel(
    target: str, tls: Tls | None = None, more: Sequence[tuple[str, int]] = ()
) -> grpc.aio.Channel:
    options = [*CHANNEL_OPTIONS, *more]
    if tls:
        return grpc.aio.secure_channel(target, tls.credentials(), [*options, *tls.options()])
    return grpc.aio.insecure_channel(target, options)


def open_blocking_channel(target: str, tls: Tls | None = None) -> grpc.Channel:
    if tls:
        return grpc.secure_channel(target, tls.credentials(), [*CHANNEL_OPTIONS, *tls.options()])
    return grpc.insecure_channel(target, CHANNEL_OPTIONS)


@contextmanager
def calling(callee: str = "") -> Iterator[None]:
    """Raise a failed call as a `TriptychError` with the same code, naming the callee."""
    try:
        yield
    except grpc.RpcError as error:
        message = f"{callee}: {error.details()}" if callee else str(error.details())
        code = error.code().name
        if "message larger than max" in message:  # gRPC's words, under the code of a full queue
            code, message = InvalidRequest.code, f"{message} (--max-request-bytes)"
        raise TriptychError.with_code(code, message) from None
