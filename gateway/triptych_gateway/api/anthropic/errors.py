"""Our errors in Anthropic's shape."""

from typing import Any

from fastapi.responses import JSONResponse

from triptych.errors import ContextLengthExceeded, Overloaded, OverQuota
from triptych.telemetry.requests import current_request_id
from triptych_gateway.api.failures import headers_for, reportable, status_for
from triptych_gateway.api.json_body import RefusedBody

OVERLOADED = 529  # in this API a 429 means that the caller is over its own quota
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    OVERLOADED: "overloaded_error",
}


def error_body(error: Exception, status: int | None = None) -> tuple[int, dict[str, Any]]:
    error = reportable(error)
    is_full = isinstance(error, Overloaded) and not isinstance(error, OverQuota)
    status = status or (OVERLOADED if is_full else status_for(error))
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = _too_long(error) if isinstance(error, ContextLengthExceeded) else str(error)
    fields: dict[str, Any] = {"type": kind, "message": message}
    if isinstance(error, RefusedBody) and "thread" in error.field_names:
        # On this, the SDK's tool runner sends its whole conversation instead.
        fields["details"] = {"error_code": "thread_unsupported_request", "unsupported": []}
    return status, {"type": "error", "error": fields, "request_id": current_request_id()}


def error_response(error: Exception, status: int | None = None) -> JSONResponse:
    status, body = error_body(error, status)
    return JSONResponse(body, status, headers_for(error))


def _too_long(error: ContextLengthExceeded) -> str:
    """Agents read the numbers out of these sentences, to trim their history or lower max_tokens."""
    prompt, context = error.prompt_tokens, error.context_tokens
    if prompt is None:
        return f"prompt is too long: {error}"
    if error.max_tokens is None:
        return f"prompt is too long: {prompt} tokens > {context - 1} maximum"  # one is the answer's
    return (
        f"input length and `max_tokens` exceed context limit: {prompt} + {error.max_tokens} > "
        f"{context}, decrease input length or `max_tokens` and try again"
    )
