"""The CPU compose file's services, each in a network namespace of its own."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from tests.support.namespaces.network import Network
from tests.support.otlp import read_spans
from tests.support.processes import ROOT, TRIPTYCH, install, wait_until
from tests.support.reference import reference_for
from tests.support.tools import compose, output, tool
from triptych import message
from triptych.models.checkpoint import Checkpoint

pytestmark = pytest.mark.system

PHOTOGRAPH = ROOT / "examples/astronaut.jpg"
# decode-2 shares PID and IPC namespaces with prefill, as compose has them all do. The others get
# their own, so that their tensors go over TCP.
SHARING = ("prefill-1", "decode-2")
ASK = ["ask", "--gateway=gateway:50051", "--detail=low", f"--image={PHOTOGRAPH}"]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    services, folder = compose("cpu"), tmp_path_factory.mktemp("compose")
    model = services["gateway"]["environment"]["TRIPTYCH_MODEL"]
    assert Checkpoint(model).weight_files  # the namespaces cannot download it
    # What the gateway's image installs.
    gateway = install(folder / "env", "-c", ROOT / "constraints.txt", f"{ROOT}[gateway]")
    machine = {name: os.environ[name] for name in ("PATH", "HOME", "HF_HOME") if name in os.environ}
    machine |= {"HF_HUB_OFFLINE": "1", "TRIPTYCH_SECRETS_FOLDER": str(folder / "secrets")}
    hosts = ["gateway-1", "encoder-1", "prefill-1", "decode-1", "decode-2"]

    with Network(folder) as network:
        for host in [*hosts, "jaeger", "client"]:
            network.add_host(host)
        receiver = ["grpc", network.addresses["jaeger"], 4317, folder / "spans"]
        network.start("jaeger", sys.executable, "-m", "tests.support.otlp", *receiver)
        processes = {}
        for host in hosts:
            name = host[:-2]
            network.name(name, f"{name}-1")
            processes[host] = network.start(
                host,
                gateway if name == "gateway" else TRIPTYCH,
                *services[name]["command"],
                isolated=host not in SHARING,
                env=services[name]["environment"] | machine,
            )
        for host, process in processes.items():
            log = folder / f"{host}.log"
            wait_until(lambda log=log, p=process: "serving" in log.read_text() or p.poll())
            assert process.poll() is None, log.read_text()
        for host in hosts:
            _, _, *check = services[host[:-2]]["healthcheck"]["test"]
            command = network.command(host, TRIPTYCH, *check)
            wait_until(lambda command=command: subprocess.run(command).returncode == 0)
        yield SimpleNamespace(network=network, model=model, gateway=gateway, processes=processes)


def triptych(deployment, *arguments):
    return output(*deployment.network.command("client", TRIPTYCH, *arguments))


def decoders(deployment):
    status = json.loads(triptych(deployment, "status", "--json", "--gateway=gateway:50051"))
    return [each for each in status["workers"] if each["role"] == "decode" and each["healthy"]]


@pytest.fixture(scope="module")
def expected(deployment):
    reference = reference_for(deployment.model)
    messages = [message("user", "Describe her.", [PHOTOGRAPH])]
    token_ids, _ = reference.generate(reference.inputs(messages, do_image_splitting=False), 12)
    return reference.processor.tokenizer.decode(token_ids, skip_special_tokens=True).strip()


@pytest.fixture
def scaled(deployment):
    deployment.network.name("decode", "decode-1", "decode-2")
    wait_until(lambda: len(decoders(deployment)) == 2)


def test_the_gateway_has_no_torch(deployment):
    script = "from importlib.util import find_spec; print(find_spec('torch'), find_spec('nixl'))"
    assert output(deployment.gateway.with_name("python"), "-c", script) == "None None\n"


def test_a_worker_refuses_the_network(deployment):
    call = [tool("grpcurl"), "-plaintext", "decode:50063", "triptych.v1.WorkerService/Describe"]
    command = deployment.network.command("client", *call)
    assert "Unauthenticated" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_right_answer_over_tcp(deployment, expected):
    assert triptych(deployment, *ASK, "--max-tokens=12", "Describe her.").strip() == expected

    def transfers():
        spans = read_spans(deployment.network.folder / "spans")
        return [each["attributes"] for each in spans if each["name"].startswith("transfer ")]

    wait_until(lambda: len(transfers()) == 2)
    assert {each["triptych.transfer.transport"] for each in transfers()} == {"tcp"}
    assert "come over TCP" in (deployment.network.folder / "prefill-1.log").read_text()


def test_a_second_replica_joins_behind_the_same_name(deployment, expected, scaled):
    before = [each["batches"] for each in decoders(deployment)]
    assert triptych(deployment, *ASK, "--max-tokens=12", "Describe her.").strip() == expected
    for topic in ("cats", "dogs"):  # new prompts, which no replica has cached
        assert triptych(deployment, "ask", ASK[1], "--max-tokens=6", f"Write about {topic}.")
    after = [each["batches"] for each in decoders(deployment)]
    assert all(now > then for now, then in zip(after, before, strict=True))


def test_the_doctor_tells_tcp_from_shared_memory(deployment, scaled):
    # From the gateway's own environment, as under `docker compose exec`.
    report = output(*deployment.network.command("gateway-1", deployment.gateway, "doctor"))
    links = re.findall(r"(ok|warn) +\w+ \S+ -> \w+ ([\d.]+):\d+: (\w+), ([\d.]+) GB/s", report)
    addresses = deployment.network.addresses
    assert {address: (verdict, transport) for verdict, address, transport, _ in links} == {
        addresses["prefill-1"]: ("warn", "tcp"),
        addresses["decode-1"]: ("warn", "tcp"),
        addresses["decode-2"]: ("ok", "cma"),
    }
    assert all(float(speed) > 0 for *_, speed in links)
    assert "PID and IPC namespaces" in report


def test_prometheus_finds_every_service_and_answers_the_dashboard(deployment, scaled):
    network = deployment.network
    network.start(
        "client",
        tool("prometheus"),
        "--config.file=deploy/monitoring/prometheus.yaml",
        f"--storage.tsdb.path={network.folder / 'prometheus'}",
        "--web.listen-address=127.0.0.1:9090",
    )
    fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"

    def query(expression):
        url = "http://127.0.0.1:9090/api/v1/query?" + urlencode({"query": expression})
        reply = subprocess.run(
            network.command("client", sys.executable, "-c", fetch, url), capture_output=True
        )
        return json.loads(reply.stdout)["data"]["result"] if reply.stdout else []

    triptych(deployment, "ask", "--gateway=gateway:50051", "--max-tokens=4", "Tell a story.")
    subprocess.run(network.command("client", TRIPTYCH, *ASK, "--temperature=-1", "Hi"))
    wait_until(lambda: len(query("up == 1")) == 5, seconds=60)
    dashboard = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        wait_until(lambda target=target: query(target["expr"]), seconds=30)


def test_a_replica_that_leaves_finishes_its_answer(deployment, scaled):
    network = deployment.network
    network.name("decode", "decode-2")
    wait_until(lambda: len(decoders(deployment)) == 1)
    script = (
        "from triptych import Client\n"
        "for each in Client('gateway:50051').stream('Hi', max_tokens=150, ignore_eos=True):\n"
        "    print(each.usage.completion_tokens, flush=True)"
    )
    command = network.command("client", sys.executable, "-c", script)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as asking:
        asking.stdout.readline(), asking.stdout.readline()
        network.name("decode", "decode-1")
        deployment.processes["decode-2"].terminate()
        assert asking.stdout.readlines()[-1] == "150\n"
    assert deployment.processes["decode-2"].wait(30) == 0
    assert [each["address"] for each in decoders(deployment)] == [
        f"{network.addresses['decode-1']}:50063"
    ]
