"""Log lines that say which request and which trace they belong to."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opentelemetry import trace

from triptych.errors import error_code

logger = logging.getLogger(__name__)
_request_id: ContextVar[str] = ContextVar("request_id", default="")


def configure_logging(service: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_add_ids)
    layout = f"%(asctime)s {service} %(levelname)s %(message)s%(ids)s"
    logging.basicConfig(format=layout, handlers=[handler])
    for package in ("triptych", "triptych_gateway", "triptych_encoder"):
        logging.getLogger(package).setLevel(level.upper())


@contextmanager
def logged_request(request_id: str, count: Callable[[str], None]) -> Iterator[None]:
    """Tag the current span and every line logged inside, then log and count the status."""
    request_id = re.sub(r"[^\w.:-]", "_", request_id[:64])  # a caller may have chosen it
    trace.get_current_span().set_attribute("triptych.request.id", request_id)
    token = _request_id.set(request_id)
    started = time.perf_counter()
    outcome = "OK"
    try:
        yield
    except BaseException as error:
        outcome = error_code(error)
        raise
    finally:
        logger.info("%s in %.3f s", outcome, time.perf_counter() - started)
        count(outcome)
        _request_id.reset(token)


def _add_ids(record: logging.LogRecord) -> bool:
    trace_id = trace.get_current_span().get_span_context().trace_id
    ids = {"request_id": _request_id.get(), "trace_id": f"{trace_id:032x}" if trace_id else ""}
    record.ids = "".join(f" {name}={value}" for name, value in ids.items() if value)
    return True
