"""What the HTTP errors of every dialect share: their statuses and headers."""

import logging

from triptych.errors import (
    Abandoned,
    DeadlineExceeded,
    Forbidden,
    InvalidRequest,
    NotFound,
    Overloaded,
    TriptychError,
    Unauthenticated,
    Unavailable,
    drop_traceback,
    error_code,
)
from triptych.telemetry.requests import current_request

logger = logging.getLogger(__name__)

# Any other code is the stack's own fault, however a worker put it to the gateway.
HTTP_STATUSES = {
    InvalidRequest.code: 400,
    Unauthenticated.code: 401,
    NotFound.code: 404,
    Overloaded.code: 429,
    Unavailable.code: 503,
    DeadlineExceeded.code: 504,
}
HEADERS = {
    Unauthenticated.code: {"www-authenticate": "Bearer"},
    Abandoned.code: {"x-should-retry": "false"},  # the SDKs retry a 500 unless told not to
}


def reportable(error: Exception) -> TriptychError:
    """The error to tell the client of. One that we did not foresee is logged first."""
    current_request().fail(error)
    if not isinstance(error, TriptychError):
        logger.error("a request failed", exc_info=error)
    drop_traceback(error)
    return error if isinstance(error, TriptychError) else TriptychError(repr(error))


def status_for(error: TriptychError) -> int:
    if isinstance(error, Forbidden) and not error.peer_addresses:  # and so not a worker's refusal
        return 403
    return HTTP_STATUSES.get(error.code, 500)


def headers_for(error: Exception) -> dict[str, str]:
    if isinstance(error, Overloaded):
        return {"retry-after": str(error.retry_after_seconds)}
    return HEADERS.get(error_code(error), {})
