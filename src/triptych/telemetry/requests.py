"""The request that the running code serves: its id, and its one line in the log."""

import json
import logging
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from opentelemetry import trace

from triptych.errors import cause_of, error_code
from triptych.telemetry.work import WorkClock

logger = logging.getLogger(__name__)

REQUEST_ID_HEADER = "x-request-id"
ACCESS_CODES = ("UNAUTHENTICATED", "PERMISSION_DENIED")
MOST_ID_CHARACTERS = 128
MOST_VALUE_CHARACTERS = 500
# Visible ASCII but for quotes and the backslash, so that it can end no header or field of a log.
NOT_PLAIN = re.compile(r"""[^!-~]|["'\\]""")


@dataclass(eq=False)
class RequestRecord:
    """What a service knows of one HTTP request or gRPC call. It never holds the content."""

    route: str = ""
    caller: str = ""  # its address
    given_id: str = ""
    is_routine: bool = False  # such as a poll, which is logged only for debugging
    # A caller may use one id twice, so whatever must be unique takes this one.
    own_id: str = field(default_factory=lambda: secrets.token_hex(12))
    # As in --api-keys, or empty for the operator. None until it has shown a key that is known.
    caller_name: str | None = None
    model: str = ""  # once it is known to be served
    code: str = "OK"
    http_status: int | None = None
    cause: str = ""
    failed_stage: str = "gateway"
    is_admitted: bool = False  # it has passed the checks that could refuse it
    figures: dict[str, float] = field(default_factory=dict)
    work: WorkClock = field(default_factory=WorkClock)
    started: float = field(default_factory=time.perf_counter)

    @property
    def id(self) -> str:
        return NOT_PLAIN.sub("_", self.given_id[:MOST_ID_CHARACTERS]) or self.own_id

    def fail(self, error: BaseException) -> None:
        """The first failure counts, since a later one only follows from it."""
        if self.code == "OK":
            self.code, self.cause = error_code(error), cause_of(error)

    def log(self) -> None:
        is_quiet = self.is_routine and self.code not in ACCESS_CODES
        if not logger.isEnabledFor(level := logging.DEBUG if is_quiet else logging.INFO):
            return
        fields = {
            "route": self.route,
            "caller": self.caller,
            "status": self.http_status,
            "cause": self.cause,
            "failed_stage": self.failed_stage != "gateway" and self.failed_stage,
            "caller_name": self.caller_name,
            "model": self.model,
            **self.figures,
            "work_seconds": self.work.seconds,
            "answer_id": self.given_id and "prompt_tokens" in self.figures and self.own_id,
        }
        details = " ".join(f"{name}={_written(value)}" for name, value in fields.items() if value)
        logger.log(level, "%s in %.3f s %s", self.code, time.perf_counter() - self.started, details)


_current: ContextVar[RequestRecord | None] = ContextVar("request", default=None)


def current_request() -> RequestRecord:
    """Outside any request, one that nobody reads."""
    return _current.get() or RequestRecord()


def current_request_id() -> str:
    return record.id if (record := _current.get()) else ""


@contextmanager
def serving(record: RequestRecord) -> Iterator[RequestRecord]:
    """Gives the request's id to the current span and to the lines and calls inside, and logs it."""
    span = trace.get_current_span()
    span.set_attribute("triptych.request.id", record.id)
    token = _current.set(record)
    try:
        yield record
    except BaseException as error:
        record.fail(error)
        raise
    finally:
        if record.work.seconds:
            span.set_attribute("triptych.work_seconds", record.work.seconds)
        record.log()
        _current.reset(token)


def _written(value: object) -> str:
    text = f"{value:.3f}" if isinstance(value, float) else str(value)[:MOST_VALUE_CHARACTERS]
    return json.dumps(text) if NOT_PLAIN.search(text) else text
