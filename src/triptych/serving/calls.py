"""Calls to other services."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from triptych.errors import TriptychError

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # a proxy set for model downloads must not carry these
    # A restarted worker should rejoin at once; gRPC's own back-off grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"dns:///{address}", CHANNEL_OPTIONS)


@contextmanager
def calling(callee: str = "") -> Iterator[None]:
    """Raise a failed call as a `TriptychError` with the same code, naming the callee."""
    try:
        yield
    except grpc.RpcError as error:
        message = f"{callee}: {error.details()}" if callee else str(error.details())
        raise TriptychError.with_code(error.code().name, message) from None
