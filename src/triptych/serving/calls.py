"""Calls to other services."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from triptych.errors import TriptychError
from triptych.serving.security import Tls

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # a proxy set for model downloads must not carry these
    # A restarted worker should rejoin at once; gRPC's own back-off grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]


def open_channel(target: str, tls: Tls | None = None) -> grpc.aio.Channel:
    if tls:
        options = [*CHANNEL_OPTIONS, *tls.options()]
        return grpc.aio.secure_channel(target, tls.credentials(), options)
    return grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)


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
        if message.endswith(")") and "message larger than max" in message:  # gRPC's own words
            message += " (--max-request-bytes)"
        raise TriptychError.with_code(error.code().name, message) from None
