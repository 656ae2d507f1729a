"""Runs one service as this process."""

import ctypes
import gc
import importlib
import logging
import os
import signal
import sys
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn

from triptych.errors import StartupError
from triptych.heap import trim_heap
from triptych.rpc.tasks import first_of
from triptych.settings import MIB, LanguageSettings, ServiceSettings, WorkerSettings
from triptych.workers.backends.registry import backend_spec
from triptych.workers.lifetime import die_with_parent, exit_now
from triptych_cli.extras import require
from triptych_cli.launch.backend import choose_backend, enter_sglangs_environment
from triptych_cli.launch.child import SUPERVISOR_PID
from triptych_cli.launch.signals import STOP_SIGNALS, until_told_to_drain

# The module whose `serve` runs each service.
SERVICE_MODULES = {
    "gateway": "triptych_cli.launch.gateways",
    "encoder": "triptych_encoder.service",
    "prefill": "triptych_prefill.service",
    "decode": "triptych_decode.service",
    "worker": "triptych_cli.launch.combined",
}
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def run_service(name: str, settings: ServiceSettings) -> None:
    """Load the named service, serve until a signal or a crash, and exit the process."""
    if supervisor := os.environ.get(SUPERVISOR_PID):
        die_with_parent(int(supervisor))
    # While it loads there is nothing to drain, and a container's first process would ignore these.
    for each in STOP_SIGNALS:
        signal.signal(each, lambda number, _: exit_now(128 + number))
    gc.disable()  # until it has loaded, which is then a fifth faster
    quieten_libraries()
    if isinstance(settings, LanguageSettings):
        settings = _with_its_backend(settings)
    if isinstance(settings, WorkerSettings):
        _prepare_worker(settings)
    else:
        require("gateway")
        hide_torch()
    import uvloop

    from triptych.telemetry.logs import configure_logging

    configure_logging(name, settings.log_level)
    service = importlib.import_module(SERVICE_MODULES[name])
    uvloop.run(_serve(name, service.serve(settings), has_supervisor=bool(supervisor)))


def _with_its_backend(settings: LanguageSettings) -> LanguageSettings:
    if settings.backend == "auto":
        has_encoder = "e" in getattr(settings, "stages", "")
        settings = choose_backend(settings, has_encoder)
    if backend_spec(settings).needs_own_python:
        enter_sglangs_environment(settings)
    return settings


def _prepare_worker(settings: WorkerSettings) -> None:
    spec = backend_spec(settings)
    require(spec.extra, own_environment=spec.needs_own_python)
    os.nice(settings.nice)  # before any thread starts, since each has its own priority
    if not spec.needs_scipy_and_triton:
        _hide_unused_libraries()


def hide_torch() -> None:
    """Make torch look uninstalled, or transformers imports it, which costs seconds and 400 MB."""
    _hide("torch", "torchvision")


def _hide_unused_libraries() -> None:
    """Make libraries that we do not use look uninstalled, or transformers imports them too."""
    import torch

    _hide("scipy")
    if not torch.cuda.is_available():
        _hide("triton")
        logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # it would say so


def _hide(*modules: str) -> None:
    for module in modules:
        sys.modules.setdefault(module, None)  # type: ignore[arg-type]


def quieten_libraries() -> None:
    # Loading part of a model makes transformers list the rest as unexpected.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


async def _serve(
    name: str, service: AbstractAsyncContextManager[Any], has_supervisor: bool
) -> NoReturn:
    from triptych.telemetry.export import exporting_spans

    signalled: list[int] = []
    try:
        with exporting_spans(name):
            async with service as running:
                settle_memory(runs_a_tower=name in ("encoder", "worker"))
                crashed = running.server.tasks.crashed
                cut_answers = running.cut_answers if name == "gateway" else None
                told = until_told_to_drain(has_supervisor, cut_answers, signalled)
                await first_of([crashed.wait(), told])
        status = signalled[0] if signalled else int(crashed.is_set())
    except StartupError as error:
        print(f"{name}: error: {error}", file=sys.stderr, flush=True)
        status = 1
    exit_now(status)


def settle_memory(runs_a_tower: bool) -> None:
    """Freeze what loading created, turn the garbage collector back on, and tune malloc."""
    # A full collection would walk the million objects of torch and transformers, and stall answers.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # or each step's messages would be walked several times
    gc.enable()
    trim_heap()  # loading converts every weight, and the originals' space would stay
    if runs_a_tower and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # Keep a layer's activations for the next layer, or each would fault its pages in anew.
        libc.mallopt(M_MMAP_THRESHOLD, 32 * MIB)
        libc.mallopt(M_TRIM_THRESHOLD, 64 * MIB)
        libc.mallopt(M_TOP_PAD, 32 * MIB)
