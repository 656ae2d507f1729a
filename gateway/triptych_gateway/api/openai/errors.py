"""Our errors in OpenAI's shape."""

import logging
from typing import Any

from fastapi.responses import JSONResponse

from triptych.errors import (
    RETRY_AFTER_SECONDS,
    Abandoned,
    DeadlineExceeded,
    InvalidRequest,
    NotFound,
    Overloaded,
    TriptychError,
    Unauthenticated,
    Unavailable,
    drop_traceback,
    error_code,
)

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
    Overloaded.code: {"retry-after": str(RETRY_AFTER_SECONDS)},
    Abandoned.code: {"x-should-retry": "false"},  # OpenAI's SDKs retry a 500 unless told not to
}


def error_body(error: Exception, status: int | None = None) -> tuple[int, dict[str, Any]]:
    if not isinstance(error, TriptychError):
        logger.error("a request failed", exc_info=error)
    drop_traceback(error)
    error = error if isinstance(error, TriptychError) else TriptychError(repr(error))
    status = status or HTTP_STATUSES.get(error.code, 500)
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    details = {"message": str(error), "type": kind, "param": None, "code": error.code.lower()}
    return status, {"error": details}


def error_response(error: Exception, status: int | None = None) -> JSONResponse:
    status, body = error_body(error, status)
    return JSONResponse(body, status, HEADERS.get(error_code(error)))
