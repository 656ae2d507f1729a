"""Log lines that say which request and which trace they belong to."""

import logging

from opentelemetry import trace

from triptych.telemetry.requests import current_request_id


def configure_logging(service: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(add_ids)
    layout = f"%(asctime)s {service} %(levelname)s %(message)s%(ids)s"
    logging.basicConfig(format=layout, handlers=[handler])
    for package in ("triptych", "triptych_gateway", "triptych_encoder"):
        logging.getLogger(package).setLevel(level.upper())


def add_ids(record: logging.LogRecord) -> bool:
    trace_id = trace.get_current_span().get_span_context().trace_id
    ids = {"request_id": current_request_id(), "trace_id": f"{trace_id:032x}" if trace_id else ""}
    record.ids = "".join(f" {name}={value}" for name, value in ids.items() if value)
    return True
