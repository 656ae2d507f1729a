"""Opens channels to other services, and turns their failures into our errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import grpc

from triptych.rpc.error_details import from_status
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
def calling(callee: str = "", address: str = "") -> Iterator[None]:
    """Raises a failed call as a `TriptychError`.

    `callee` names the other side for people. A worker's `address` goes into `peer_addresses`, from
    which the gateway learns of broken links.
    """
    try:
        yield
    except grpc.RpcError as failure:
        raise from_status(failure, callee, address) from None
