"""What the compose files and manifests must do for builds, reboots, rollouts and first starts."""

import configparser
import re
from collections import Counter

import pytest
import yaml

from tests.support.processes import ROOT
from tests.support.tools import compose, output, tool
from triptych.runner.cpu.compiler import CACHE

WORKERS = ("encoder", "prefill", "decode")
KERNELS = "/home/triptych/.cache"
DEFAULT_MODEL_BYTES = 16.7e9
PULL_SECONDS = 600  # an allowance for the worker's image


@pytest.fixture(scope="module")
def deployments():
    documents = yaml.safe_load_all(output(tool("kustomize"), "build", "deploy/kubernetes"))
    return {
        each["metadata"]["name"].removeprefix("triptych-"): each["spec"]
        for each in documents
        if each["kind"] == "Deployment"
    }


def container_of(deployment):
    [container] = deployment["template"]["spec"]["containers"]
    return container


@pytest.mark.parametrize(
    ("overrides", "topology"),
    [
        *(((), topology) for topology in (None, "e+pd", "ep+d", "epd")),
        (("cpu",), None),
        (("sglang",), None),
        (("sglang",), "e+pd"),
    ],
)
def test_each_tag_in_use_is_built_once(overrides, topology):
    arguments = [f"--file=deploy/compose/{topology}.yaml"] if topology else []
    services = compose(*overrides, arguments=arguments).values()
    ours = [each for each in services if each["image"].startswith("triptych-")]
    builders = [each for each in ours if "build" in each]
    assert Counter(each["image"] for each in builders) == {each["image"]: 1 for each in ours}
    for each in builders:
        recipe = each["build"]["target"]
        assert each["image"] == f"triptych-{recipe}"
    assert {each["pull_policy"] for each in ours} == {"never"}  # no stranger's image of that name


def test_compose_can_build_for_cuda_12():
    assert compose()["decode"]["build"]["args"]["CUDA_MAJOR"] == "13"
    variables = {"CUDA_MAJOR": "12", "TORCH_INDEX": "https://wheels.example/cu126"}
    assert compose(**variables)["decode"]["build"]["args"] == variables


def test_the_systemd_unit_starts_the_anchor_before_the_workers():
    unit = configparser.ConfigParser()
    unit.read(ROOT / "deploy/compose/triptych.service")
    project = yaml.safe_load((ROOT / "docker-compose.yaml").read_text())["name"]
    assert unit["Unit"]["After"] == unit["Install"]["WantedBy"] == "docker.service"
    assert unit["Service"]["ExecStart"].endswith(f"docker compose --project-name {project} start")
    services = compose()
    assert all("anchor" in services[role]["depends_on"] for role in WORKERS)
    grace = [int(services[role]["stop_grace_period"][:-1]) for role in ("gateway", "decode")]
    assert unit["Service"].getint("TimeoutStopSec") > sum(grace)


@pytest.mark.parametrize("overrides", [(), ("sglang",)])
def test_compose_keeps_the_compiled_kernels(overrides):
    services = compose(*overrides)
    for role in WORKERS:
        mounts = {each["target"]: each for each in services[role]["volumes"]}
        assert (mounts[KERNELS]["type"], mounts[KERNELS]["source"]) == ("volume", "kernels")
    assert CACHE.is_relative_to("~/.cache")


def test_the_workers_image_finds_gkes_driver_and_owns_its_kernel_folder():
    text = (ROOT / "Dockerfile").read_text()
    last_stage = text.partition(" AS worker\n")[2]
    [folders] = re.findall(r"^ENV .*LD_LIBRARY_PATH=(\S+)", last_stage, re.MULTILINE)
    assert "/usr/local/nvidia/lib64" in folders.split(":")
    # Docker gives a new volume to root unless the image has the folder.
    assert re.search(rf"install -d -o triptych .*{KERNELS}", text)


def test_a_rollout_needs_no_spare_gpu(deployments):
    for role in WORKERS:
        rolling = deployments[role]["strategy"]["rollingUpdate"]
        assert rolling == {"maxSurge": 0, "maxUnavailable": 1}
    assert "strategy" not in deployments["gateway"]  # it has no GPU, so its new pod comes first


def test_no_rollout_times_out_while_a_worker_downloads(deployments):
    for role in WORKERS:
        probe = container_of(deployments[role])["startupProbe"]
        drain = deployments[role]["template"]["spec"]["terminationGracePeriodSeconds"]
        longest = drain + PULL_SECONDS + probe["periodSeconds"] * probe["failureThreshold"]
        for waiting in (role, "gateway"):
            assert deployments[waiting]["progressDeadlineSeconds"] > longest


def test_a_pod_has_disk_for_the_model_and_keeps_its_kernels(deployments):
    for role in WORKERS:
        container = container_of(deployments[role])
        requested = container["resources"]["requests"]["ephemeral-storage"]
        assert int(requested.removesuffix("Gi")) * 2**30 > DEFAULT_MODEL_BYTES
        mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
        volumes = {each["name"] for each in deployments[role]["template"]["spec"]["volumes"]}
        assert {mounts["/models"], mounts[KERNELS]} <= volumes
    assert "ephemeral-storage" in container_of(deployments["gateway"])["resources"]["requests"]
