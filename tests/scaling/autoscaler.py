"""KEDA and Kubernetes' autoscaler in small: the shipped rules, on a real Prometheus, but faster."""

import math
import re
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import yaml

from tests.support.processes import wait_until
from tests.support.tools import output, tool
from triptych.rpc.addresses import free_port

SPEED = 20  # every time in the rules is this many times shorter
TOLERANCE = 0.1  # Kubernetes ignores a ratio that is this near to 1


def manifests(folder):
    return list(yaml.safe_load_all(output(tool("kustomize"), "build", f"deploy/{folder}")))


@contextmanager
def prometheus(folder, targets_url):
    """Yields its URL. It scrapes the gateway, and the workers that the gateway lists."""
    jobs = [
        {
            "job_name": "gateway",
            "static_configs": [{"targets": [httpx.URL(targets_url).netloc.decode()]}],
        },
        {
            "job_name": "workers",
            "http_sd_configs": [{"url": targets_url, "refresh_interval": "1s"}],
        },
    ]
    config = folder / "prometheus.yaml"
    config.write_text(yaml.dump({"global": {"scrape_interval": "750ms"}, "scrape_configs": jobs}))
    address = f"127.0.0.1:{free_port('127.0.0.1')}"
    flags = [f"--config.file={config}", f"--web.listen-address={address}"]
    command = [tool("prometheus"), *flags, f"--storage.tsdb.path={folder / 'series'}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            yield f"http://{address}"
        finally:
            server.kill()


def wait_until_scraping(url):
    def has_series():
        with suppress(httpx.HTTPError):
            query = {"query": "triptych_backlog_seconds"}
            reply = httpx.get(f"{url}/api/v1/query", params=query, trust_env=False)
            return reply.raise_for_status().json()["data"]["result"]
        return False

    wait_until(has_series)


class Autoscaler:
    """One ScaledObject, as the HorizontalPodAutoscaler that KEDA makes of it would act."""

    def __init__(self, spec, prometheus, most):
        self._triggers = spec["triggers"]
        self._behavior = spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]
        self._bounds = spec["minReplicaCount"], min(spec["maxReplicaCount"], most)
        self._prometheus = prometheus
        self._wishes = []  # each with its time
        self._changed_at = {"scaleUp": -math.inf, "scaleDown": -math.inf}

    async def replicas(self, current):
        wishes = [await self._wish(trigger, current) for trigger in self._triggers]
        now = time.monotonic() * SPEED
        self._wishes.append((now, max(wishes)))
        direction = "scaleUp" if max(wishes) > current else "scaleDown"
        rules = self._behavior[direction]
        [policy] = rules["policies"]
        if now - self._changed_at[direction] < policy["periodSeconds"]:
            return current
        step = policy["value"] * (current / 100 if policy["type"] == "Percent" else 1)
        since = now - rules["stabilizationWindowSeconds"]
        recent = [wish for at, wish in self._wishes if at >= since]
        if direction == "scaleUp":
            wanted = min(max(current, min(recent)), math.ceil(current + step), self._bounds[1])
        else:
            wanted = max(min(current, max(recent)), math.floor(current - step), self._bounds[0])
        if wanted != current:
            self._changed_at[direction] = now
        return wanted

    async def _wish(self, trigger, current):
        assert (trigger["type"], trigger["metricType"]) == ("prometheus", "AverageValue")
        metadata = trigger["metadata"]
        query = re.sub(r"\[(\d+)m]", lambda m: f"[{int(m[1]) * 60 // SPEED}s]", metadata["query"])
        reply = await self._prometheus.get("/api/v1/query", params={"query": query})
        results = reply.raise_for_status().json()["data"]["result"]
        assert len(results) <= 1, "KEDA takes only one series"
        if not results:
            return current if metadata.get("ignoreNullValues") == "false" else 0
        is_a_time = "backlog_seconds" in query
        threshold = float(metadata["threshold"]) / (SPEED if is_a_time else 1)
        needed = float(results[0]["value"][1]) / threshold
        return current if abs(needed / current - 1) <= TOLERANCE else math.ceil(needed)
