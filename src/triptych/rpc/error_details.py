"""Carries a `TriptychError` across gRPC: its class as the status code, and the rest as a detail."""

from typing import Any

import grpc
from google.rpc import status_pb2

from triptych import v1 as pb
from triptych.errors import (
    RETRY_AFTER_SECONDS,
    ConnectionFailed,
    InvalidRequest,
    Overloaded,
    TriptychError,
)

DETAILS_TRAILER = "grpc-status-details-bin"
RETRY_TRAILER = "retry-after"
# The message travels twice, once percent-encoded, and gRPC may refuse over 8 KiB of trailers.
MAX_MESSAGE_BYTES = 1500

Trailers = tuple[tuple[str, str | bytes], ...]


def to_status(error: TriptychError) -> tuple[grpc.StatusCode, str, Trailers]:
    """The arguments with which a server aborts a call."""
    code = grpc.StatusCode[error.code]
    message = str(error).encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
    detail = pb.ErrorDetail(peer_addresses=error.peer_addresses)
    trailers: Trailers = ()
    if isinstance(error, Overloaded):
        detail.retry_after_seconds = RETRY_AFTER_SECONDS
        trailers = ((RETRY_TRAILER, str(RETRY_AFTER_SECONDS)),)
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(detail)
    return code, message, (*trailers, (DETAILS_TRAILER, status.SerializeToString()))


def from_status(failure: grpc.RpcError, callee: str, address: str) -> TriptychError:
    """The error that a failed call stands for. `callee` begins its message."""
    code = failure.code()
    message = f"{callee}: {failure.details()}" if callee else str(failure.details())
    metadata: Any = failure.trailing_metadata() or ()  # pairs, of one class for each kind of stub
    trailers = dict(iter(metadata))
    detail = _find_detail(trailers.get(DETAILS_TRAILER, b""))

    error: TriptychError
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and RETRY_TRAILER not in trailers:
        # A full queue always says when to come back. gRPC refuses a large message without that.
        error = InvalidRequest(f"{message} (--max-request-bytes)")
    elif code is grpc.StatusCode.UNAVAILABLE and detail is None:
        error = ConnectionFailed(message)
    else:
        error = TriptychError.with_code(code.name, message)

    nearest = [address] if address else []
    further = detail.peer_addresses if detail else ()
    return error.with_peers(*nearest, *further)


def _find_detail(status: str | bytes) -> pb.ErrorDetail | None:
    detail = pb.ErrorDetail()
    for packed in status_pb2.Status.FromString(status).details:
        if packed.Unpack(detail):
            return detail
    return None
