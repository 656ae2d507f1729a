"""Our errors in OpenAI's shape."""

import json
from typing import Any

from fastapi.responses import JSONResponse

from triptych.errors import ContextLengthExceeded
from triptych.telemetry.requests import current_request_id
from triptych_gateway.api.failures import headers_for, reportable, status_for


def error_body(error: Exception, status: int | None = None) -> tuple[int, dict[str, Any]]:
    error = reportable(error)
    status = status or status_for(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    message, code = str(error), error.code.lower()
    if isinstance(error, ContextLengthExceeded):
        # Some agent frameworks look for the code, and others for these opening words.
        message = f"This model's maximum context length is {error.context_tokens} tokens: {error}"
        code = "context_length_exceeded"
    fields = {"message": message, "type": kind, "param": None, "code": code}
    return status, {"error": fields | {"request_id": current_request_id()}}


def error_response(error: Exception, status: int | None = None) -> JSONResponse:
    status, body = error_body(error, status)
    return JSONResponse(body, status, headers_for(error))


def error_event(error: Exception) -> str:
    _, body = error_body(error)
    return f"data: {json.dumps(body)}\n\n"
