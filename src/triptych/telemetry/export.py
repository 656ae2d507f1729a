"""Sends spans where the standard OTEL_* variables say. With none set, nothing is recorded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from triptych.errors import StartupError

OTLP_GRPC_PORT = ":4317"
OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}


@contextmanager
def exporting_spans(service: str) -> Iterator[None]:
    """Export this service's spans while the block runs, and flush them when it ends."""
    default = "otlp" if _otlp_setting("ENDPOINT") else "none"
    setting = os.environ.get("OTEL_TRACES_EXPORTER") or default
    names = setting.lower().replace(",", " ").split()
    if "none" in names or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        yield
        return
    ours = Resource.create({"service.name": f"triptych-{service}", "service.namespace": "triptych"})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
    for name in names:
        provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _exporter(name: str) -> SpanExporter:
    installed = entry_points(group="opentelemetry_traces_exporter")
    key = _otlp_exporter_name() if name == "otlp" else name
    if key not in installed.names:
        known = ", ".join(sorted(installed.names))
        raise StartupError(f"OTEL_TRACES_EXPORTER is {name!r}; the installed ones are {known}")
    exporter: SpanExporter = installed[key].load()()
    return exporter


def _otlp_exporter_name() -> str:
    # SDKs disagree on the default protocol, so let the port decide.
    endpoint = _otlp_setting("ENDPOINT").rstrip("/")
    protocol = _otlp_setting("PROTOCOL") or (
        "grpc" if endpoint.endswith(OTLP_GRPC_PORT) else "http/protobuf"
    )
    if protocol not in OTLP_EXPORTERS:
        raise StartupError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")
    return OTLP_EXPORTERS[protocol]


def _otlp_setting(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general
