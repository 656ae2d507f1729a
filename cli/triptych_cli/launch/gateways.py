"""Runs the gateway as one process or, with `--gateway-workers`, as several on the same ports."""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from triptych.settings import GatewaySettings
from triptych_cli.flags import as_text, variable_name
from triptych_cli.launch.child import SUPERVISOR_PID
from triptych_cli.launch.signals import DRAIN_SIGNAL, END_SIGNAL
from triptych_gateway import service
from triptych_gateway.service import RunningGateway
from triptych_gateway.siblings import Siblings

SIBLING = "TRIPTYCH_GATEWAY_SIBLING"  # a further process's index, a colon, and the shared folder
POLL_SECONDS = 0.5


def serve(settings: GatewaySettings) -> AbstractAsyncContextManager[RunningGateway]:
    if settings.gateway_workers == 1:
        return service.serve(settings)
    if SIBLING not in os.environ:
        return _serve_as_first(settings)
    index, _, folder = os.environ[SIBLING].partition(":")
    return service.serve(settings, Siblings(Path(folder), int(index), settings.gateway_workers))


@asynccontextmanager
async def _serve_as_first(settings: GatewaySettings) -> AsyncIterator[RunningGateway]:
    others: list[subprocess.Popen[bytes]] = []
    with TemporaryDirectory(prefix="triptych-") as folder:
        siblings = Siblings(Path(folder), 0, settings.gateway_workers)
        async with service.serve(settings, siblings) as running:
            keeping = running.server.tasks.spawn(_keep_others(others, settings, running, folder))

            def cut_answers() -> None:
                running.cut_answers()
                for process in others:
                    process.send_signal(END_SIGNAL)

            try:
                yield replace(running, cut_answers=cut_answers)
            finally:
                keeping.cancel()
                for process in others:  # all drain at once
                    process.send_signal(DRAIN_SIGNAL)
        for process in others:
            await asyncio.to_thread(process.wait)


async def _keep_others(
    others: list[subprocess.Popen[bytes]],
    settings: GatewaySettings,
    running: RunningGateway,
    folder: str,
) -> None:
    """Starts the other processes, and crashes the gateway if one ends.

    A lost process takes its share of the metrics with it, so the gateway must restart as a whole.
    """
    # Until then the processes would each find the workers in their own time, and disagree.
    while running.fleet.problem():  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)
    for index in range(1, settings.gateway_workers):
        others.append(_start(settings, running, f"{index}:{folder}"))
    while all(process.poll() is None for process in others):  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)
    raise RuntimeError("one of the gateway's processes has ended")


def _start(
    settings: GatewaySettings, running: RunningGateway, place: str
) -> subprocess.Popen[bytes]:
    values = settings.model_dump(exclude_none=True) | {
        "http_port": running.url.rpartition(":")[2],
        "grpc_port": running.server.address.rpartition(":")[2],
        "unix_socket": "",
    }
    environment = {
        **os.environ,
        **{variable_name(name): as_text(value) for name, value in values.items()},
        SUPERVISOR_PID: str(os.getpid()),
        SIBLING: place,
    }
    command = [sys.executable, "-P", "-m", "triptych_cli", "gateway"]
    # In a group of its own, so that Ctrl-C comes to the first process alone.
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, process_group=0)
