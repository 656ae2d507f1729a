"""Downloads a model, starts a stack for it, and waits until it can answer."""

import gc
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from rich.console import Console

from triptych import v1 as pb
from triptych.errors import StartupError, TriptychError
from triptych.workers.backends.sglang.arguments import parse_arguments
from triptych_cli.extras import require
from triptych_cli.launch.process import hide_torch, quieten_libraries
from triptych_cli.launch.supervisor import Supervisor, UpSettings

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


@contextmanager
def running_stack(settings: UpSettings) -> Iterator[Supervisor]:
    """A stack that is ready to answer. A stop signal raises `KeyboardInterrupt`."""
    require("serve")
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _interrupt_once)
    if settings.backend == "sglang":
        _check_sglang_settings(settings)
    _download(settings)
    with Supervisor(settings) as stack:
        stack.start()
        _wait_until_ready(stack)
        yield stack


def _interrupt_once(*_: object) -> NoReturn:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
    raise KeyboardInterrupt


def _check_sglang_settings(settings: UpSettings) -> None:
    parse_arguments(settings.sglang_arg)
    if not settings.topology.startswith("e+"):
        raise StartupError("an encoder cannot share a worker with SGLang; use e+p+d or e+pd")
    if not (python := settings.sglang_python) or not shutil.which(python.expanduser()):
        raise StartupError(
            "--backend sglang needs --sglang-python: the Python of a second environment, with "
            'pip install ".[sglang]"'
        )


def _download(settings: UpSettings) -> None:
    hide_torch()
    quieten_libraries()
    gc.disable()  # it would slow the imports
    from triptych.models.checkpoint import Checkpoint
    from triptych.workers.backends.sglang.support import check_runs_on_sglang

    console.print(f"Fetching {settings.model}")
    checkpoint = Checkpoint(settings.model)
    if settings.backend == "sglang":
        check_runs_on_sglang(checkpoint)
    size = sum(file.stat().st_size for file in checkpoint.weight_files)
    gc.enable()
    gc.collect()  # the hub's progress bars close only then, and would draw over our output
    console.print(f"Starting {checkpoint.family.title} ({size / 1e6:,.0f} MB of weights)")


def _wait_until_ready(stack: Supervisor) -> None:
    started = time.monotonic()
    pending = {child.address: child for child in stack.children}
    status = pb.StatusResponse()
    with stack.client(timeout=10) as client, console.status("") as spinner:
        while pending or not status.ready:
            spinner.update("Loading " + ", ".join(child.role for child in pending.values()))
            time.sleep(0.25)
            stack.check()
            with suppress(TriptychError):
                status = client.status()
                # A combined worker is listed once for each stage, and is ready when all are.
                loading = {each.address for each in status.workers if not each.healthy}
                ready = {
                    each.address: each.info.device
                    for each in status.workers
                    if each.address not in loading
                }
                for address, device in {stack.gateway.address: "", **ready}.items():
                    if child := pending.pop(address, None):
                        took = time.monotonic() - started
                        console.print(f"  {child.role:8} {address:22} {device:7} {took:4.1f} s")
                if not pending and not status.ready:
                    raise StartupError(status.problem)
    console.print("Ready", style="bold green")
