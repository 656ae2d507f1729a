"""A driver that is too old for torch. A library built here stands for the driver's."""

import ctypes
import subprocess

import pytest
import torch

from triptych.errors import StartupError
from triptych.workers import cuda_driver
from triptych.workers.device import _torch_device
from triptych_cli.doctor import host
from triptych_cli.doctor.finding import Verdict


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a host on which torch counts a GPU but cannot use it, as with an old driver."""

    def set_up(driver, torch_cuda="13.0", status=0):
        library, loaded = tmp_path / "libcuda.so.1", tmp_path / "version"
        loaded.touch()
        if driver:
            source = f"int cuDriverGetVersion(int *v) {{ *v = {driver}; return {status}; }}"
            command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
            subprocess.run(command, input=source, text=True, check=True)
        monkeypatch.setattr(cuda_driver, "CDLL", lambda name: ctypes.CDLL(tmp_path / name))
        monkeypatch.setattr(host, "KERNEL_DRIVER", loaded)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    return set_up


def test_the_doctor_names_an_old_driver_and_both_cures(machine):
    machine(12040)
    [(verdict, text)] = host._gpus()
    assert verdict == Verdict.FAIL
    assert "too old: it supports CUDA 12.4, but torch is built for CUDA 13.0" in text
    assert "release 580 or later, or use the CUDA 12 build" in text


def test_no_other_build_is_offered_for_a_cuda_11_driver(machine):
    machine(11080, torch_cuda="12.6")
    assert cuda_driver.old_driver_problem().endswith("Upgrade the driver to release 525 or later")


@pytest.mark.parametrize(
    ("driver", "torch_cuda"), [(13000, "13.2"), (12020, "12.6"), (13000, "12.6"), (12040, None)]
)
def test_a_driver_that_is_new_enough_is_not_blamed(machine, driver, torch_cuda):
    machine(driver, torch_cuda)
    [(verdict, text)] = host._gpus()
    assert (verdict, text.endswith("sees no GPU")) == (Verdict.FAIL, True)


@pytest.mark.parametrize(("driver", "status"), [(None, 0), (12040, 34)], ids=["missing", "stub"])
def test_the_doctor_says_when_the_drivers_library_is_not_found(machine, driver, status):
    machine(driver, status=status)
    [(verdict, text)] = host._gpus()
    assert (verdict, "LD_LIBRARY_PATH" in text) == (Verdict.FAIL, True)


@pytest.mark.parametrize("name", ["cuda", "cuda:3"])
def test_a_worker_that_wants_a_gpu_points_at_the_driver(machine, name):
    machine(12040)
    with pytest.raises(StartupError, match=f"--device is {name}, but the NVIDIA driver is too old"):
        _torch_device(name)


def test_auto_takes_the_cpu_and_says_why(machine, caplog):
    machine(12040)
    assert _torch_device("cpu").type == "cpu"
    assert not caplog.text
    assert _torch_device("auto").type == "cpu"
    assert "running on the CPU, because the NVIDIA driver is too old" in caplog.text
