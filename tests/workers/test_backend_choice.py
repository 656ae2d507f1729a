"""What `--backend auto` takes. A library built here stands for the GPU's driver."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import run
from triptych import v1 as pb
from triptych_cli.doctor.stack import judge_worker

DRIVER = """
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDriverGetVersion(int *version) { *version = %d; return 0; }
"""
CHOOSE = """
import os, sys
from triptych.settings import BACKEND_REASON, DecodeSettings
from triptych_cli.launch.process import hide_torch
hide_torch()
from triptych_cli.launch.backend import choose_backend
print(choose_backend(DecodeSettings(), bool(sys.argv[1])).backend, os.environ[BACKEND_REASON])
"""


def with_a_gpu(folder, cuda=13000):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER % cuda, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "sglang it is installed"),
        ({"TRIPTYCH_DEVICE": "cpu"}, "hf it is the one for a CPU"),
        ({"TRIPTYCH_SGLANG_PYTHON": "/nowhere/python"}, "hf SGLang is not installed"),
        ({"cuda": 12040}, "hf SGLang needs a driver for CUDA 13"),
        ({"encoder": "yes"}, "hf SGLang cannot share a worker with an encoder"),
        ({"family": "gemma4_moe"}, "hf SGLang cannot serve this model, since an image's tokens"),
    ],
    ids=str,
)
def test_the_choice_and_its_reason(tiny, tmp_path, changes, expected):
    environment = os.environ | with_a_gpu(tmp_path, changes.get("cuda", 13000))
    environment["TRIPTYCH_MODEL"] = tiny(changes.get("family", "qwen2_5_vl"))
    environment["TRIPTYCH_SGLANG_PYTHON"] = sys.executable
    environment |= {name: value for name, value in changes.items() if name.isupper()}
    command = [sys.executable, "-c", CHOOSE, changes.get("encoder", "")]
    assert subprocess.check_output(command, env=environment, text=True).startswith(expected)


def test_a_worker_moves_into_sglangs_environment(tiny, tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "$TRIPTYCH_BACKEND_REASON: $*"\n')
    python.chmod(0o755)
    flags = [f"--model={tiny('qwen2_5_vl')}", f"--sglang-python={python}"]
    result = run("decode", *flags, **with_a_gpu(tmp_path))
    reason, command = result.stdout.strip().split(": ")
    assert reason == "it is installed, and serves this model on a GPU"
    assert command.split() == ["-P", "-m", "triptych_cli", "decode", *flags, "--backend=sglang"]


def test_the_doctor_says_which_and_why():
    info = pb.WorkerInfo(backend=pb.BACKEND_HF, backend_reason="it is the one for a CPU")
    worker = pb.WorkerStatus(role=pb.STAGE_DECODE, address="here:1", healthy=True, info=info)
    assert list(judge_worker(worker))[-1][1] == (
        "decode here:1 has the HF back end: it is the one for a CPU"
    )
