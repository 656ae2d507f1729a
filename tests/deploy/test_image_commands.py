"""What `make images` and `make smoke` ask of a builder. A script stands for Docker and buildah."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

# It records each call. The decode service fails, and the others run until they are stopped.
BUILDER = """#!{python} -S
import json, sys, time
with open({calls!r}, "a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
if sys.argv[1] in ("start", "run"):
    name = next(word for word in sys.argv if word.startswith("triptych-smoke-"))
    if any(name in line and '"decode"' in line for line in open({calls!r})):
        sys.exit("decode: error: no weights")
    time.sleep(60)
"""


@pytest.fixture
def make(tmp_path):
    """Runs make on a host that has only these builders, and returns its result and their calls."""

    def run(builders, *arguments):
        for name in builders:
            script = BUILDER.format(python=sys.executable, calls=str(tmp_path / f"{name}.calls"))
            (tmp_path / name).write_text(script)
            (tmp_path / name).chmod(0o755)
        result = subprocess.run(
            [shutil.which("make"), f"PYTHON={sys.executable}", *arguments],
            cwd=ROOT,
            env={"PATH": str(tmp_path), "HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        calls = {
            path.stem: [json.loads(line) for line in path.read_text().splitlines()]
            for path in tmp_path.glob("*.calls")
        }
        return result, calls

    return run


@pytest.mark.parametrize(
    ("installed", "arguments", "used"),
    [
        (["docker", "buildah"], [], "docker"),
        (["buildah"], [], "buildah"),
        (["docker", "buildah"], ["BUILDER=buildah"], "buildah"),
    ],
)
def test_images_are_built_under_the_names_that_compose_uses(make, installed, arguments, used):
    _, calls = make(installed, "images", *arguments)
    assert calls == {
        used: [
            ["build", "--target", target, "--tag", f"triptych-{target}:latest", "."]
            for target in ("gateway", "worker", "sglang")
        ]
    }


def test_the_variables_reach_the_dockerfiles(make):
    worker = ["BASE_IMAGE=mine", "CUDA_MAJOR=12", "TORCH_INDEX=https://wheels.example/a?b&c"]
    sglang = ["SGLANG_EXCLUDES=one two"]
    names = ["REGISTRY=registry.example/team", "TAG=7"]
    _, calls = make(["docker"], "image-worker", "image-sglang", *worker, *sglang, *names)
    expected = [("worker", "Dockerfile", worker), ("sglang", "Dockerfile", worker + sglang)]
    for call, (image, file, variables) in zip(calls["docker"], expected, strict=True):
        assert f"registry.example/team/triptych-{image}:7" in call
        assert [word for word in call if "=" in word] == variables
        for variable in variables:
            assert f"\nARG {variable.partition('=')[0]}=" in (ROOT / file).read_text()


@pytest.mark.parametrize("builder", ["docker", "buildah"])
def test_a_failed_smoke_test_shows_the_logs_and_leaves_no_container(make, builder):
    result, calls = make([builder], "smoke")
    assert result.returncode != 0
    assert "decode: error: no weights" in result.stderr
    assert "the decode service exited with status 1" in result.stderr
    words = [word for call in calls[builder] for word in call]
    created = {word.removeprefix("--name=") for word in words if word.startswith("--name=")}
    assert len(created) == 4
    assert created == {call[-1] for call in calls[builder] if call[0] == "rm"}
    assert {word for word in words if word.startswith("--host=")} == {"--host=127.0.0.1"}
