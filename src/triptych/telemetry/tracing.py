"""Spans, and carrying their context from one service to the next."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from triptych.errors import cause_of, error_code

_tracer = trace.get_tracer("triptych")


@contextmanager
def span(
    name: str,
    attributes: dict[str, Any] | None = None,
    kind: SpanKind = SpanKind.INTERNAL,
    headers: Iterable[tuple[str, Any]] | None = None,
) -> Iterator[Span]:
    """A child of the current span, or of the caller's when given its `headers`."""
    parent = None if headers is None else propagate.extract(dict(headers))
    with _tracer.start_as_current_span(
        name, parent, kind, attributes, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield current
        except BaseException as error:
            current.set_attribute("error.type", error_code(error))
            if isinstance(error, Exception) and current.is_recording():
                current.set_status(StatusCode.ERROR, cause_of(error))
            raise


def trace_metadata() -> tuple[tuple[str, str], ...]:
    """gRPC metadata that makes the callee's spans children of the current one."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return tuple(headers.items())
