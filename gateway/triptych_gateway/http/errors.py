"""Our errors in OpenAI's shape."""

import logging
from typing import Any

from fastapi.responses import JSONResponse

from triptych.errors import TriptychError

logger = logging.getLogger(__name__)

# Any other code is the stack's own fault, however a worker put it to the gateway.
HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "NOT_FOUND": 404,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
HEADERS = {401: {"www-authenticate": "Bearer"}}


def error_body(error: Exception, status: int | None = None) -> tuple[int, dict[str, Any]]:
    if not isinstance(error, TriptychError):
        logger.error("a request failed", exc_info=error)
        error = TriptychError(repr(error))
    status = status or HTTP_STATUSES.get(error.code, 500)
    kind = "invalid_request_error" if status < 500 else "server_error"
    details = {"message": str(error), "type": kind, "param": None, "code": error.code.lower()}
    return status, {"error": details}


def error_response(error: Exception, status: int | None = None) -> JSONResponse:
    status, body = error_body(error, status)
    return JSONResponse(body, status, HEADERS.get(status))
