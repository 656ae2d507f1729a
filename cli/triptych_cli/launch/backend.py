"""Settles `--backend auto`, and moves a worker into the environment that has its back end."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from triptych.settings import BACKEND_REASON, EngineSettings
from triptych.workers.cuda_driver import count_gpus, driver_cuda_version

Settings = TypeVar("Settings", bound=EngineSettings)

SGLANG_CUDA = 13


def choose_backend(settings: Settings, is_beside_an_encoder: bool) -> Settings:
    """The reason goes into the environment, where child processes find it too."""
    against = _reason_against_sglang(settings, is_beside_an_encoder)
    os.environ[BACKEND_REASON] = against or "it is installed, and serves this model on a GPU"
    return settings.model_copy(update={"backend": "hf" if against else "sglang"})


def _reason_against_sglang(settings: Any, is_beside_an_encoder: bool) -> str:
    if settings.device == "cpu" or not count_gpus():
        return "it is the one for a CPU"
    if not (find_spec("sglang") or sglang_python(settings)):
        return "SGLang is not installed; see --sglang-python"
    if (driver_cuda_version() or (0, 0))[0] < SGLANG_CUDA:
        return f"SGLang needs a driver for CUDA {SGLANG_CUDA}"
    if is_beside_an_encoder:
        return "SGLang cannot share a worker with an encoder"
    from triptych.models.checkpoint import Checkpoint
    from triptych.workers.backends.sglang.support import sglang_problem

    problem = sglang_problem(Checkpoint.from_settings(settings), settings.enable_lora)
    return problem and f"SGLang cannot serve this model, since {problem}"


def sglang_python(settings: EngineSettings) -> str | None:
    return shutil.which(path.expanduser()) if (path := settings.sglang_python) else None


def enter_sglangs_environment(settings: EngineSettings) -> None:
    """Replace this process by the same command in --sglang-python, unless that is running now."""
    python = sglang_python(settings)
    if python and not find_spec("sglang") and Path(python).absolute() != Path(sys.executable):
        os.execv(python, [python, "-P", "-m", "triptych_cli", *sys.argv[1:], "--backend=sglang"])
