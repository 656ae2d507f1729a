"""A worker's Prometheus metrics."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.protocol.names import stage_name
from triptych.rpc.addresses import join_address
from triptych.runner.fast_paths import TURNED_OFF
from triptych.transfer.metrics import TransferMetrics

GAUGES = {
    "active_requests": "Requests in progress, waiting ones included.",
    "waiting_requests": "Those of them that nothing is working on just now.",
    "leases": "Live leases.",
}
COUNTERS = {
    "tiles_encoded": "Tiles that went through the vision tower.",
    "store_hits": "Tiles or images that came from the embedding store.",
    "batches": "Forward passes.",
    "tokens_computed": "Tokens that went through the language model.",
    "drafted_tokens": "Guessed tokens that a step has checked.",
    "accepted_tokens": "Those of them that the model then wrote.",
    "preemptions": "Sequences moved out of a full KV pool.",
}


class WorkerMetrics(Collector):
    """The collector behind a worker's /metrics.

    Most values are read from the worker's own description at each scrape.
    """

    def __init__(
        self, roles: list["pb.Stage.ValueType"], describe: Callable[[], pb.WorkerInfo]
    ) -> None:
        self._stage = "+".join(map(stage_name, roles))
        self._describe = describe
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.transfers = TransferMetrics(self._stage, self._registry)
        self._requests = Counter(
            "triptych_worker_requests",
            "Finished requests, by gRPC status.",
            ["stage", "code"],
            registry=self._registry,
        )

    def count_request(self, code: str) -> None:
        self._requests.labels(self._stage, code).inc()

    def collect(self) -> Iterator[Metric]:
        info = self._describe()
        load = info.load
        for kind, fields in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for field, meaning in fields.items():
                metric = kind(f"triptych_{field}", meaning, labels=["stage"])
                metric.add_metric([self._stage], getattr(load, field))
                yield metric
        work = CounterMetricFamily(
            "triptych_work_seconds", "Time in forward passes.", labels=["stage", "work"]
        )
        for kind_of_work, seconds in load.work.ListFields():
            work.add_metric([self._stage, kind_of_work.name.removesuffix("_seconds")], seconds)
        yield work
        pools = GaugeMetricFamily(
            "triptych_pool_used_ratio", "The share of a pool in use.", labels=["stage", "pool"]
        )
        for pool in load.pools:
            pools.add_metric([self._stage, pool.name], pool.used_rows / pool.total_rows)
        yield pools
        failed = GaugeMetricFamily(
            "triptych_fast_path_failed",
            "1 for a fast path that could not be used, and 0 if it is in use or was turned off.",
            labels=["stage", "path"],
        )
        for path in info.fast_paths:
            failed.add_metric([self._stage, path.name], path.problem not in ("", TURNED_OFF))
        yield failed

    @contextmanager
    def serve(self, host: str, port: int) -> Iterator[int]:
        """Serve /metrics from a thread, and yield the port."""
        try:
            server, _ = start_http_server(port, host, self._registry)
        except OSError as error:
            raise StartupError(f"cannot listen on {join_address(host, port)}: {error}") from None
        try:
            yield server.server_port
        finally:
            threading.Thread(target=server.shutdown, daemon=True).start()  # it takes half a second
