"""Prometheus metrics of the tensors that a worker receives."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from triptych.telemetry.buckets import SECONDS_BUCKETS

LABELS = ["stage", "pool", "transport"]


class TransferMetrics:
    """The counters of bytes and time for each transfer, by pool and transport."""

    def __init__(self, stage: str, registry: CollectorRegistry) -> None:
        self._stage = stage
        self._bytes = Counter(
            "triptych_transfer_bytes", "Bytes received by NIXL.", LABELS, registry=registry
        )
        self._seconds = Histogram(
            "triptych_transfer_seconds",
            "Time from asking for a tensor to having it.",
            LABELS,
            registry=registry,
            buckets=SECONDS_BUCKETS,
        )

    def count(self, pool: str, transport: str, size_bytes: int, seconds: float) -> None:
        self._bytes.labels(self._stage, pool, transport).inc(size_bytes)
        self._seconds.labels(self._stage, pool, transport).observe(seconds)
