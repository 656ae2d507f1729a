"""Carries a `TriptychError` across gRPC: its class as the status code, and the rest as a detail."""

from typing import Any

import grpc
from google.rpc import status_pb2
from grpc_status import rpc_status

from triptych import v1 as pb
from triptych.errors import ConnectionFailed, InvalidRequest, Overloaded, TriptychError

RETRY_TRAILER = "retry-after"
# The message travels twice, once percent-encoded, and gRPC may refuse over 8 KiB of trailers.
MAX_MESSAGE_BYTES = 1500
MAX_CAUSE_BYTES = 300

Trailers = tuple[tuple[str, str | bytes], ...]


def to_status(
    error: TriptychError, request_id: str = "", cause: str = ""
) -> tuple[grpc.StatusCode, str, Trailers]:
    """The arguments with which a server aborts a call."""
    code = grpc.StatusCode[error.code]
    message = str(error).encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
    cause = cause.encode("ascii", "replace")[:MAX_CAUSE_BYTES].decode()
    detail = pb.ErrorDetail(peer_addresses=error.peer_addresses, request_id=request_id, cause=cause)
    trailers: Trailers = (("x-request-id", request_id),)
    if isinstance(error, Overloaded):
        detail.retry_after_seconds = error.retry_after_seconds
        trailers += ((RETRY_TRAILER, str(error.retry_after_seconds)),)
    # A proxy may trim the header's copy of the message, which must equal this one.
    status = status_pb2.Status(code=code.value[0], message=message.strip())
    status.details.add().Pack(detail)
    return code, status.message, (*trailers, *rpc_status.to_status(status).trailing_metadata)


def from_status(failure: grpc.RpcError, callee: str, address: str) -> TriptychError:
    """The error that a failed call stands for. `callee` begins its message."""
    code = failure.code()
    message = f"{callee}: {failure.details()}" if callee else str(failure.details())
    call: Any = failure  # of one class for each kind of stub
    trailers = dict(iter(call.trailing_metadata() or ()))
    status, detail = rpc_status.from_call(call), pb.ErrorDetail()
    is_ours = status and any(packed.Unpack(detail) for packed in status.details)

    error: TriptychError
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and RETRY_TRAILER not in trailers:
        # A full queue always says when to come back. gRPC refuses a large message without that.
        error = InvalidRequest(f"{message} (--max-request-bytes)")
    elif code is grpc.StatusCode.UNAVAILABLE and not is_ours:
        error = ConnectionFailed(message)
    else:
        error = TriptychError.with_code(code.name, message, detail.cause)
    error.request_id = detail.request_id
    if isinstance(error, Overloaded) and detail.retry_after_seconds:
        error.retry_after_seconds = detail.retry_after_seconds

    nearest = [address] if address else []
    return error.with_peers(*nearest, *detail.peer_addresses)
