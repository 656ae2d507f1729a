"""The shipped configuration and alert rules, on a real Prometheus with its clock sped up."""

import asyncio
import os
import re
import subprocess
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from prometheus_client import start_http_server

from tests.support.processes import ROOT, wait_until
from tests.support.stack import WORKERS, serve
from tests.support.tools import compose, tool
from triptych import v1 as pb
from triptych.rpc.addresses import free_port
from triptych.runner.fast_paths import TURNED_OFF
from triptych.workers.metrics import WorkerMetrics
from triptych_gateway.metrics import GatewayMetrics

CONFIG, RULES = (
    (ROOT / "deploy/monitoring" / name).read_text() for name in ("prometheus.yaml", "alerts.yaml")
)
KEY = "a \"key\" with $HOME, 'quotes' and a \\"
MINUTE_MS = 200  # how long a minute of the rules lasts here


@contextmanager
def prometheus(folder, config, **variables):
    """Starts it by compose's own command, in a folder that stands for the container's."""
    service = compose(arguments=["--profile=monitoring"], **variables)["prometheus"]
    rules = re.sub(r"\b(\d+)m\b", lambda match: f"{int(match[1]) * MINUTE_MS}ms", RULES)
    contents = {
        "prometheus.yaml": re.sub(r"_interval: \w+", "_interval: 200ms", config),
        "alerts.yaml": rules.replace("* 60", f"* {MINUTE_MS / 1000}"),
    }
    folder.mkdir(exist_ok=True)
    for volume in service["volumes"]:
        inside = os.path.relpath(volume["target"], service["working_dir"])
        (folder / inside).write_text(contents[Path(volume["source"]).name])

    address = f"127.0.0.1:{free_port('127.0.0.1')}"
    words = [*service["entrypoint"], *service["command"], f"--web.listen-address={address}"]
    # `docker compose config` prints each dollar sign doubled.
    command = [word.replace("$$", "$").replace("=/prometheus", "=data") for word in words]
    environment = {name: value.replace("$$", "$") for name, value in service["environment"].items()}
    environment["PATH"] = f"{Path(tool('prometheus')).parent}:{os.defpath}"

    def query(expression):
        assert process.poll() is None
        with suppress(httpx.TransportError):
            url = f"http://{address}/api/v1/query"
            response = httpx.get(url, params={"query": expression}, trust_env=False)
            if response.is_success:
                return [each["metric"] for each in response.json()["data"]["result"]]
        return []

    with subprocess.Popen(command, cwd=folder, env=environment) as process:
        try:
            yield query
        finally:
            process.kill()


async def test_prometheus_finds_the_workers_with_a_key_and_without(stack, tmp_path):
    addresses = {f"{role}_addresses": [getattr(stack, role).server.address] for role in WORKERS}
    async with AsyncExitStack() as held:
        locked = await held.enter_async_context(
            serve("gateway", stack.model, api_key=KEY, **addresses)
        )

        def start(name, gateway, **variables):
            config = CONFIG.replace("gateway:8000", gateway.url.removeprefix("http://"))
            return held.enter_context(prometheus(tmp_path / name, config, **variables))

        without_key = start("open", stack.gateway)
        with_key = start("locked", locked, TRIPTYCH_API_KEY=KEY)
        shut_out = start("shut out", locked)

        def check():
            for query in (without_key, with_key):
                wait_until(lambda query=query: len(query("up == 1")) == 4, seconds=60)
            wait_until(lambda: shut_out("up == 1"), seconds=60)
            assert [each["job"] for each in shut_out("up")] == ["gateway"]

        await asyncio.to_thread(check)


async def test_the_rules_name_only_metrics_that_a_stack_exports(stack):
    [found] = (await stack.http.get("/metrics/targets")).json()
    urls = [stack.gateway.url, *(f"http://{target}" for target in found["targets"])]
    text = "".join([(await stack.http.get(f"{url}/metrics")).text for url in urls])
    exported = set(re.findall(r"# TYPE (\w+)", text))
    # A counter has its time of birth only once it has counted something.
    named = {name.replace("_created", "_total") for name in re.findall(r"triptych_\w+", RULES)}
    assert len(named) == 4
    assert named - exported == set()


@contextmanager
def serving(registry):
    server, _ = start_http_server(0, "127.0.0.1", registry)
    try:
        yield server.server_port
    finally:
        server.shutdown()


def worker_metrics(stage, problem):
    info = pb.WorkerInfo(fast_paths=[pb.FastPath(name="native step", problem=problem)])
    return WorkerMetrics([stage], lambda: info)


@pytest.fixture
def exporters():
    """Our own collectors, with set values. Prefill is in trouble, and the other stages are not."""
    gateway, second_gateway = GatewayMetrics(), GatewayMetrics()
    for stage, seconds in {"encoder": 0, "prefill": 30, "decode": 3}.items():
        gateway.backlog.labels(stage).set(seconds)
        second_gateway.backlog.labels(stage).set(seconds)
    encoder = worker_metrics(pb.STAGE_ENCODER, "")
    prefill = worker_metrics(pb.STAGE_PREFILL, "it needs a C compiler")
    decode = worker_metrics(pb.STAGE_DECODE, TURNED_OFF)
    with (
        serving(gateway.registry) as first,
        serving(second_gateway.registry) as second,  # two gateways' reports of 3 s must not add up
        encoder.serve("127.0.0.1", 0) as third,
        prefill.serve("127.0.0.1", 0) as fourth,
        decode.serve("127.0.0.1", 0) as fifth,
    ):
        ports = (first, second, third, fourth, fifth)
        yield gateway, prefill, decode, [f"127.0.0.1:{port}" for port in ports]


def test_each_alert_fires_for_the_stage_in_trouble_alone(exporters, tmp_path):
    gateway, prefill, decode, targets = exporters
    config = CONFIG.partition("  - job_name: workers")[0].replace('["gateway:8000"]', str(targets))
    decode.transfers.count("kv", "tcp", 1000, 0.1)  # long ago

    with prometheus(tmp_path, config) as query:

        def alerts(selector='ALERTS{alertstate="firing"}'):
            prefill.transfers.count("embeddings", "tcp", 1000, 0.1)
            decode.transfers.count("kv", "cma", 1000, 0.1)
            return {(each["alertname"], each["stage"]) for each in query(selector)}

        names = re.findall(r"alert: (\w+)", RULES)
        expected, failovers = (
            {(name, "prefill") for name in names},
            ("TriptychFailovers", "prefill"),
        )
        wait_until(lambda: alerts() == expected - {failovers}, seconds=60)
        gateway.retries.labels("decode").inc()
        for _ in ("as the counter appears", "as it grows"):
            gateway.retries.labels("prefill").inc(5)
            wait_until(lambda: failovers in alerts(), seconds=30)
            wait_until(lambda: failovers not in alerts(), seconds=30)
        assert alerts("last_over_time(ALERTS[1h])") == expected
