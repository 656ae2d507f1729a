"""Downloads a model, starts a stack for it, and waits until it can answer."""

import gc
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

from rich.console import Console

from triptych import v1 as pb
from triptych.errors import StartupError, TriptychError
from triptych.protocol.names import stage_name
from triptych.settings import BACKEND_REASON
from triptych.workers.backends.registry import backend_spec
from triptych_cli.extras import require
from triptych_cli.launch.backend import choose_backend, sglang_python
from triptych_cli.launch.process import hide_torch, quieten_libraries
from triptych_cli.launch.signals import STOP_SIGNALS, StopAtOnce, StopRequests
from triptych_cli.supervisor import Supervisor, UpSettings

if TYPE_CHECKING:
    from triptych.models.checkpoint import Checkpoint

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


@contextmanager
def running_stack(settings: UpSettings) -> Iterator[Supervisor]:
    """Start a stack, and yield it once it can answer. It drains when the block ends.

    A stop signal raises `KeyboardInterrupt`. A second raises `SystemExit`, and kills the stack.
    """
    require("serve")
    requests = StopRequests(_interrupt, _stop_at_once)
    for number in (*STOP_SIGNALS, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, requests)
    if settings.lora_modules or settings.allowed_lora_path:
        settings = settings.model_copy(update={"enable_lora": True})
    _check_backend(settings)
    # Every service gets this commit, so a branch that moves cannot change one that restarts.
    checkpoint = _download(settings)
    settings = settings.model_copy(update={"revision": checkpoint.commit})
    stages = "".join(stage_name(each)[0] for each in checkpoint.stages)
    del checkpoint
    if settings.backend == "auto":  # once for all, since prefill and decode must agree
        settings = choose_backend(settings, not settings.topology.startswith("e+"))
        console.print(
            f"The back end is {backend_spec(settings).title}: {os.environ[BACKEND_REASON]}"
        )
    with Supervisor(settings, stages) as stack:
        stack.start()
        _wait_until_ready(stack)
        yield stack


def keep_alive(stack: Supervisor) -> NoReturn:
    """Restart each service that ends."""
    while True:
        for child in stack.children:
            if news := child.keep_alive():
                console.print(news)
        time.sleep(0.25)


def _interrupt() -> NoReturn:
    raise KeyboardInterrupt


def _stop_at_once(status: int) -> NoReturn:
    raise StopAtOnce(status)


def _check_backend(settings: UpSettings) -> None:
    """Refuse what the workers would refuse, before anything is downloaded."""
    spec = backend_spec(settings)
    spec.check_settings(settings)
    encoder_is_apart = settings.topology.startswith("e+")
    if not encoder_is_apart and not spec.shares_worker_with_encoder:
        raise StartupError(f"an encoder cannot share a worker with {spec.title}; use e+p+d or e+pd")
    if spec.needs_own_python and not sglang_python(settings):
        raise StartupError(
            f"--backend {settings.backend} needs --sglang-python: the Python of a second "
            f'environment, with pip install ".[{spec.extra}]"'
        )


def _download(settings: UpSettings) -> "Checkpoint":
    hide_torch()
    quieten_libraries()
    gc.disable()  # it would slow the imports
    from triptych.models.checkpoint import Checkpoint
    from triptych_gateway.fleet.adapter_files import adapter_folder, named_paths

    console.print(f"Fetching {settings.model}")
    checkpoint = Checkpoint.from_settings(settings)
    backend_spec(settings).check_checkpoint(checkpoint, settings)
    for name, path in named_paths(settings.lora_modules).items():
        adapter_folder(name, path)  # the services download nothing
    adapter_files = [checkpoint.adapter.weights_file] if checkpoint.adapter else []
    size = sum(file.stat().st_size for file in [*adapter_files, *checkpoint.weight_files])
    gc.enable()
    gc.collect()  # the hub's progress bars close only then, and would draw over our output
    console.print(f"Starting {checkpoint.family.title} ({size / 1e6:,.0f} MB of weights)")
    return checkpoint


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
                ready = {stack.gateway.address: "", **_ready_workers(status)}
                for address, device in ready.items():
                    if child := pending.pop(address, None):
                        took = time.monotonic() - started
                        console.print(f"  {child.role:8} {address:22} {device:7} {took:4.1f} s")
                if not pending and not status.ready:
                    raise StartupError(status.problem)
    console.print("Ready", style="bold green")


def _ready_workers(status: pb.StatusResponse) -> dict[str, str]:
    """The device of each worker that is ready, by its address."""
    # A combined worker is listed once for each stage, and is ready when all are.
    loading = {each.address for each in status.workers if not each.healthy}
    return {
        each.address: each.info.device for each in status.workers if each.address not in loading
    }
