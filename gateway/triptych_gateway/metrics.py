"""The gateway's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from triptych.telemetry.buckets import SECONDS_BUCKETS


class GatewayMetrics:
    """What `/metrics` serves. The registry is its own, so that gateways can share a process."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.first_token = self._seconds(
            "time_to_first_token", "From a request to its first token."
        )
        self.inter_token = self._seconds("inter_token", "Between the tokens of an answer.")
        self.stage = self._seconds("stage", "Time in each stage, queues included.", "stage")
        self._requests = self._counter("requests", "Finished requests, by gRPC status.", "code")
        self._errors = self._counter("errors", "Failed requests, by where.", "stage", "code")
        self.retries = self._counter(
            "retries", "Attempts after the first, by what failed.", "stage"
        )
        self.tokens = self._counter("tokens", "Prompt, cached and completion tokens.", "kind")
        self.completion_tokens = self.tokens.labels("completion")
        self.active = self._gauge("active_requests", "Requests in progress.", "stage")
        self.workers = self._gauge("healthy_workers", "Workers that can be used.", "stage")

    def count_request(self, last_stage: str, code: str) -> None:
        self._requests.labels(code).inc()
        if code not in ("OK", "CANCELLED"):
            self._errors.labels(last_stage, code).inc()

    def _seconds(self, name: str, meaning: str, *labels: str) -> Histogram:
        name = f"triptych_{name}_seconds"
        return Histogram(name, meaning, labels, registry=self.registry, buckets=SECONDS_BUCKETS)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"triptych_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"triptych_{name}", meaning, labels, registry=self.registry)
