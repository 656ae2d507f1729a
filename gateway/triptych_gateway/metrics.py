"""The gateway's Prometheus metrics."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from triptych.telemetry.buckets import SECONDS_BUCKETS
from triptych.telemetry.requests import ACCESS_CODES, RequestRecord

# One process's samples by their metric's name, each as its name, its labels and its value.
Report = dict[str, list[Any]]
# Every process sees the same workers, so these are not added up.
FLEET_METRICS = ("triptych_healthy_workers", "triptych_backlog_seconds")
ANSWER_ROUTES = (
    *("/completions", "/responses", "/messages", "/embeddings", "/score", "/rerank"),
    *("/Generate", "/Embeddings", "/Score"),
)


class GatewayMetrics:
    """What `/metrics` serves. The registry is its own, so that gateways can share a process."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.first_token = self._seconds(
            "time_to_first_token", "From a request to its first token."
        )
        self.inter_token = self._seconds("inter_token", "Between the tokens of an answer.")
        self.stage = self._seconds("stage", "Time in each stage, queues included.", "stage")
        self.wait = self._seconds("wait", "A request's wait for a stage, or for a worker.", "stage")
        self._requests = self._counter("requests", "Finished requests, by gRPC status.", "code")
        self._errors = self._counter("errors", "Failed requests, by where.", "stage", "code")
        self.retries = self._counter(
            "retries", "Attempts after the first, by what failed.", "stage"
        )
        self.tokens = self._counter("tokens", "Prompt, cached and completion tokens.", "kind")
        self.completion_tokens = self.tokens.labels("completion")
        self._caller_requests = self._counter(
            "usage_requests", "Finished requests for a model.", "caller", "model", "code"
        )
        self._caller_tokens = self._counter(
            "usage_tokens", "The tokens of finished requests.", "caller", "model", "kind"
        )
        self.active = self._gauge("active_requests", "Requests in progress.", "stage")
        self.workers = self._gauge("healthy_workers", "Workers that can be used.", "stage")
        self.backlog = self._gauge(
            "backlog_seconds", "The work that waits for a stage alone, over its rate.", "stage"
        )

    def count_request(self, request: RequestRecord) -> None:
        """Counts one that asked for an answer, or that was turned away whatever it asked for."""
        code = request.code
        if request.route.endswith(ANSWER_ROUTES) or code in ACCESS_CODES:
            self._requests.labels(code).inc()
            if code not in ("OK", "CANCELLED"):
                self._errors.labels(request.failed_stage, code).inc()
        if request.model:
            labels = request.caller_name or "", request.model
            self._caller_requests.labels(*labels, code).inc()
            for kind in ("prompt", "cached", "completion") if request.is_admitted else ():
                tokens = request.figures.get(f"{kind}_tokens", 0)
                self._caller_tokens.labels(*labels, kind).inc(tokens)

    def report(self) -> Report:
        return {
            metric.name: [(each.name, each.labels, each.value) for each in metric.samples]
            for metric in self.registry.collect()
        }

    def exposition(self, sibling_reports: list[Report]) -> bytes:
        """Prometheus's text for the whole gateway, given its other processes' reports."""
        return generate_latest(MetricTotals(self.registry, sibling_reports))

    def _seconds(self, name: str, meaning: str, *labels: str) -> Histogram:
        name = f"triptych_{name}_seconds"
        return Histogram(name, meaning, labels, registry=self.registry, buckets=SECONDS_BUCKETS)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"triptych_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"triptych_{name}", meaning, labels, registry=self.registry)


class MetricTotals(Collector):
    """One process's metrics, with those of its siblings added.

    prometheus-client's multiprocess mode reports 0 for a gauge that is worked out when it is read.
    """

    def __init__(self, own: CollectorRegistry, reports: list[Report]) -> None:
        self._own = own
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        for metric in self._own.collect():
            if metric.name not in FLEET_METRICS:
                theirs = [Sample(*each) for report in self._reports for each in report[metric.name]]
                metric.samples = _add_up([*metric.samples, *theirs])
            yield metric


def _add_up(samples: list[Sample]) -> list[Sample]:
    values: dict[tuple[str, tuple[tuple[str, str], ...]], list[float]] = {}
    for sample in samples:
        values.setdefault((sample.name, tuple(sample.labels.items())), []).append(sample.value)
    return [
        Sample(name, dict(labels), min(each) if name.endswith("_created") else sum(each))
        for (name, labels), each in values.items()
    ]
