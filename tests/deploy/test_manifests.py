"""The compose files and the Kubernetes manifests, through their own tools."""

import subprocess
import sys
from collections import Counter

import kubernetes_validate
import pytest
import yaml

from tests.support.stack import SERVICES
from tests.support.tools import compose, output, tool
from triptych.workers.backends.sglang.arguments import parse_arguments
from triptych.workers.device import SGLANG_KV_FRACTION

WORKERS = ("encoder", "prefill", "decode")
WEIGHTS_GB = {"encoder": 1.4, "prefill": 15.3, "decode": 15.3}  # Qwen2.5-VL-7B in bfloat16


def settings_of(role, environment):
    """Fails on a variable that the service does not have, or a value that it refuses."""
    ours = {name: value for name, value in environment.items() if name.startswith("TRIPTYCH_")}
    # An empty variable counts as not set, but the service must still have it.
    kind, options = SERVICES[role][1], {name[9:].lower(): value for name, value in ours.items()}
    assert options.keys() <= kind.model_fields.keys()
    return kind(**{name: value for name, value in options.items() if value != ""})


def test_the_gpu_stack():
    services = compose(arguments=["--profile=monitoring"], HF_TOKEN="secret")
    assert services.keys() == {"gateway", *WORKERS, "anchor", "jaeger", "prometheus", "grafana"}
    for service in services.values():
        assert service["restart"] == "unless-stopped"
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
    gateway = settings_of("gateway", services["gateway"]["environment"])
    assert gateway.model == "Qwen/Qwen2.5-VL-7B-Instruct"
    for role in WORKERS:
        worker = services[role]
        settings = settings_of(role, worker["environment"])
        [port] = worker["ports"]
        assert getattr(gateway, f"{role}_addresses") == [f"{role}:{settings.port}"]
        assert (port["target"], "-" in port["published"]) == (settings.port, True)
        assert worker["pid"] == worker["ipc"] == "service:anchor"
        assert worker["deploy"]["resources"]["reservations"]["devices"][0]["count"] == -1
        assert (settings.model, worker["environment"]["HF_TOKEN"]) == (gateway.model, "secret")


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_the_gateway_knows_where_it_is_published(host):
    gateway = compose(PUBLISH_HOST=host)["gateway"]
    published = settings_of("gateway", gateway["environment"]).published_host
    assert {port["host_ip"] for port in gateway["ports"]} == {published} == {host}


def test_every_service_gets_the_revision_and_the_context():
    services = compose(TRIPTYCH_REVISION="v2", TRIPTYCH_MAX_MODEL_LEN="4096")
    for role in ("gateway", *WORKERS):
        settings = settings_of(role, services[role]["environment"])
        assert (settings.revision, settings.max_model_len) == ("v2", 4096)


def test_the_cpu_stack_asks_for_no_gpu():
    services = compose("cpu")
    assert not any("deploy" in service for service in services.values())
    assert {services[role]["environment"]["TRIPTYCH_DEVICE"] for role in WORKERS} == {"cpu"}


@pytest.mark.parametrize("topology", ["e+pd", "ep+d", "epd"])
def test_each_topology_has_an_override(topology):
    services = compose(arguments=[f"--file=deploy/compose/{topology}.yaml"])
    gateway, served = settings_of("gateway", services["gateway"]["environment"]), {}
    for name in services.keys() & WORKERS:
        command, *flags = services[name]["command"]
        variables = {f"TRIPTYCH_{each[2:].split('=')[0]}": each.split("=")[1] for each in flags}
        settings = settings_of(command, services[name]["environment"] | variables)
        assert services[name]["ports"][0]["target"] == settings.port
        served[getattr(settings, "stages", name[0])] = f"{name}:{settings.port}"
    assert served.keys() == set(topology.split("+"))
    for role in WORKERS:
        [address] = [address for stages, address in served.items() if role[0] in stages]
        assert getattr(gateway, f"{role}_addresses") == [address]


@pytest.mark.parametrize(
    ("overrides", "variables", "backend"),
    [((), {}, "auto"), ((), {"TRIPTYCH_BACKEND": "hf"}, "hf"), (("sglang",), {}, "sglang")],
)
def test_prefill_and_decode_have_the_image_with_both_back_ends(overrides, variables, backend):
    services = compose(*overrides, DECODE_SGLANG_ARGS="tp_size=2 quantization=fp8", **variables)
    assert services["encoder"]["image"] == "triptych-worker"
    for role in ("prefill", "decode"):
        assert services[role]["image"] == "triptych-sglang"
        settings = settings_of(role, services[role]["environment"])
        assert settings.backend == backend
    assert settings.sglang_arg == ("tp_size=2", "quantization=fp8")


def test_tensor_parallel_stages_take_gpus_of_their_own():
    services = compose(arguments=["--env-file=deploy/compose/tensor-parallel.env"])
    gpus = []
    for role in WORKERS:
        settings = settings_of(role, services[role]["environment"])
        count = parse_arguments(getattr(settings, "sglang_arg", ())).get("tp_size", 1)
        gpus += [int(settings.device.removeprefix("cuda:")) + rank for rank in range(count)]
    assert gpus == [0, 1, 2, 3, 4]


def test_beside_an_encoder_both_stages_take_hf():
    decode = compose(arguments=["--file=deploy/compose/ep+d.yaml"])["decode"]
    assert settings_of("decode", decode["environment"]).backend == "hf"


@pytest.mark.parametrize(
    ("file", "gpus", "gigabytes"), [("one-gpu", 1, 80), ("two-gpus", 2, 40), (None, 3, 40)]
)
def test_pools_size_themselves_and_sglangs_fractions_add_up(file, gpus, gigabytes):
    arguments = [f"--env-file=deploy/compose/{file}.env"] if file else []
    services = compose(arguments=arguments)
    stages = {role: settings_of(role, services[role]["environment"]) for role in WORKERS}
    sharing, used = Counter(each.device for each in stages.values()), Counter()
    for role, settings in stages.items():
        assert getattr(settings, "kv_memory_fraction", None) is None
        used[settings.device] += WEIGHTS_GB[role] / gigabytes
        used[settings.device] += getattr(settings, "embedding_memory_fraction", 0)
        if role != "encoder" and sharing[settings.device] > 1:
            used[settings.device] += SGLANG_KV_FRACTION
    assert len(used) == gpus
    assert max(used.values()) < 0.9


def test_replicas_claim_distinct_devices_and_a_dead_ones_comes_back(tmp_path):
    script = (
        "import pathlib, sys; from triptych.workers.device_claims import claim_device\n"
        "print(claim_device(['cuda:2', 'cuda:3'], pathlib.Path(sys.argv[1])), flush=True); input()"
    )
    replicas = []

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        replicas.append(subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes))
        return replicas[-1].stdout.readline().strip()

    try:
        assert [start(), start()] == ["cuda:2", "cuda:3"]
        replicas[1].kill()
        replicas[1].wait()
        assert [start(), start()] == ["cuda:3", "cuda:2"]
    finally:
        for replica in replicas:
            replica.communicate("\n")


def test_the_kubernetes_manifests():
    documents = list(yaml.safe_load_all(output(tool("kustomize"), "build", "deploy/kubernetes")))
    for document in documents:
        kubernetes_validate.validate(document, "1.33", strict=True)
    named = {(each["kind"], each["metadata"]["name"]): each for each in documents}
    [shared] = [each["data"] for each in documents if each["kind"] == "ConfigMap"]
    pods = {
        role: named["Deployment", f"triptych-{role}"]["spec"]["template"]
        for role in ("gateway", *WORKERS)
    }
    for role in WORKERS:
        pod, service = pods[role]["spec"], named["Service", f"triptych-{role}"]["spec"]
        [container] = pod["containers"]
        port = container["readinessProbe"]["grpc"]["port"]
        environment = shared | {each["name"]: each.get("value") for each in container["env"]}
        assert settings_of(role, environment).drain_seconds < pod["terminationGracePeriodSeconds"]
        assert container["args"][:2] == [role, f"--port={port}"]
        assert service["clusterIP"] == "None"
        assert {"secretRef": {"name": "triptych-access"}} in container["envFrom"]  # not optional
        assert service["selector"].items() <= pods[role]["metadata"]["labels"].items()
        flag = f"--{role}-addresses=triptych-{role}:{port}"
        assert flag in pods["gateway"]["spec"]["containers"][0]["args"]
