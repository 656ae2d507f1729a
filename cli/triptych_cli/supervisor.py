"""Starts a whole stack on this machine, and stops it."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import cycle
from tempfile import TemporaryDirectory
from typing import Literal, Self

from pydantic import Field

from triptych.client import Client
from triptych.errors import StartupError
from triptych.rpc.addresses import join_address, local_host
from triptych.rpc.credentials import with_api_key
from triptych.settings import (
    ComputeSettings,
    EmbeddingPoolSettings,
    EngineSettings,
    FrontSettings,
    StoreSettings,
)
from triptych_cli.flags import as_text, variable_name
from triptych_cli.launch.child import SUPERVISOR_PID, Child
from triptych_cli.launch.signals import (
    DRAIN_SIGNAL,
    END_SIGNAL,
    HOLD_SIGNAL,
    LAST_WORDS_SECONDS,
    StopAtOnce,
)

LOOPBACK = "127.0.0.1"
KILL_AFTER_SECONDS = 5
WORKER_DRAIN_SECONDS = 30  # for a SIGTERM to one worker; when the stack stops they are idle
ROLES = {"e": "encoder", "p": "prefill", "d": "decode"}
# On shared cores, answers in progress come first, then prompts, then images.
NICENESS = {"e": 10, "ep": 10, "p": 5}


class UpSettings(
    StoreSettings, EngineSettings, EmbeddingPoolSettings, ComputeSettings, FrontSettings
):
    """The settings of `triptych up`: those that it passes on to its services, and the topology."""

    encoders: int = Field(1, gt=0)
    """How many encoders."""
    prefills: int = Field(1, gt=0)
    """How many prefill workers."""
    decoders: int = Field(1, gt=0)
    """How many decode workers."""
    topology: Literal["e+p+d", "e+pd", "ep+d", "epd"] = "e+p+d"
    """Which stages run apart. Stages that share a worker get the largest of their counts."""
    log_level: Literal["debug", "info", "warning", "error"] = "warning"
    """The least severe messages to log."""
    drain_seconds: float = Field(30, ge=0)
    """How long requests in progress may go on after Ctrl-C or SIGTERM."""


class Supervisor:
    """The parent of a local stack's processes, which starts them and stops them in order.

    The gateway listens on `--host`. The workers stay on loopback, without TLS.
    """

    def __init__(self, settings: UpSettings, stages: str = "epd") -> None:
        """`stages` are the first letters of those that the model needs."""
        self.stages = stages
        self.children: list[Child] = []
        keyed = with_api_key(settings, settings.host)
        self.made_up_key = None if settings.api_key else keyed.api_key
        if settings.api_keys and not settings.api_key:  # for our own calls, and told to nobody
            keyed = keyed.model_copy(update={"api_key": secrets.token_hex(16)})
        # A key on the gateway would be worth little beside open workers.
        token = settings.worker_token or (keyed.api_key and secrets.token_hex(16))
        self._settings = keyed.model_copy(update={"worker_token": token})
        self.api_key = keyed.api_key
        self._reservations = ExitStack()
        folder = self._reservations.enter_context(TemporaryDirectory(prefix="triptych-"))
        self._socket_file = f"{folder}/gateway"
        self.local_address = f"unix:{self._socket_file}"
        self._cores_file = f"{folder}/cores"

    def __enter__(self) -> Self:
        return self

    def client(self, timeout: float | None = None) -> Client:
        """A client on the gateway's socket file, which works whatever its TLS settings."""
        return Client(self.local_address, timeout, self.api_key)

    def start(self) -> None:
        self._start_gateway(self._start_workers())

    def _start_workers(self) -> dict[str, list[str]]:
        """Returns the gateway's settings that list the workers' addresses."""
        settings = self._settings
        counts = {"e": settings.encoders, "p": settings.prefills, "d": settings.decoders}
        devices = cycle(settings.device.split(","))
        addresses = {}
        needed = "".join(each for each in settings.topology if each in f"{self.stages}+")
        for stages in filter(None, needed.split("+")):
            count = max(counts[letter] for letter in stages)
            workers = [self._start_worker(stages, next(devices).strip()) for _ in range(count)]
            for letter in stages:
                addresses[f"{ROLES[letter]}_addresses"] = [worker.address for worker in workers]
        return addresses

    def _start_gateway(self, addresses: dict[str, list[str]]) -> None:
        settings = self._settings
        host = local_host(settings.host)
        http_port = settings.http_port or self._reserve_port()
        grpc_port = settings.grpc_port or self._reserve_port()
        self.url = f"{settings.scheme}://{join_address(host, http_port)}"
        self.gateway = self._spawn(
            "gateway",
            join_address(host, grpc_port),
            {
                **addresses,
                "http_port": http_port,
                "grpc_port": grpc_port,
                "unix_socket": self._socket_file,
                "refuse_while_draining": True,  # no load balancer will take its clients away
            },
            # Huge pages make copying a large request, which holds the GIL, five times as fast.
            GLIBC_TUNABLES="glibc.malloc.hugetlb=1",
        )

    def check(self) -> None:
        """Raise `StartupError` if any child has ended."""
        for child in self.children:
            if child.ending:
                raise StartupError(f"the {child.role} {child.ending}, so the stack has stopped")

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        try:
            if kind is not StopAtOnce:
                self._drain()
        finally:  # also when a second signal cuts the drain short
            gateways = [child for child in self.children if child.role == "gateway"]
            try:
                _stop(gateways, 3 * LAST_WORDS_SECONDS, END_SIGNAL)
            finally:
                for child in self.children:
                    child.process.kill()
                for child in self.children:
                    child.process.wait()
                self._reservations.close()

    def _drain(self) -> None:
        """The gateway goes first, so that the requests it drains still have their workers."""
        gateways = [child for child in self.children if child.role == "gateway"]
        workers = [child for child in self.children if child.role != "gateway"]
        for worker in workers:
            worker.process.send_signal(HOLD_SIGNAL)
        _stop(gateways, self._settings.drain_seconds + KILL_AFTER_SECONDS)
        _stop(workers, KILL_AFTER_SECONDS)

    def _start_worker(self, stages: str, device: str) -> Child:
        port = self._reserve_port()
        overrides = {
            "host": LOOPBACK,
            "port": port,
            "device": device,
            "nice": NICENESS.get(stages, 0),
            "stages": stages,
        }
        # Threads spin for tens of microseconds: a thread that sleeps at once is slow to wake, and
        # one that spins for long takes a core from another service.
        environment = {"GOMP_SPINCOUNT": "1000"}
        if not self._settings.threads:  # each then computes on every core
            overrides["cores_file"] = self._cores_file
        overrides |= {
            "drain_seconds": max(WORKER_DRAIN_SECONDS, self._settings.drain_seconds),
            "metrics_port": 0,
            "rendezvous_port": 0,
        }
        overrides |= dict.fromkeys(["tls_cert", "tls_key", "tls_client_ca", "unix_socket"], "")
        return self._spawn(
            ROLES.get(stages, "worker"), f"{LOOPBACK}:{port}", overrides, **environment
        )

    def _spawn(
        self, role: str, address: str, overrides: dict[str, object], **defaults: str
    ) -> Child:
        """Start a service with our settings and `overrides` in its environment.

        `defaults` are further variables, which the user's own environment may replace.
        """
        settings = self._settings.model_dump(exclude_none=True) | overrides
        settings |= {"worker_ca": "", "no_worker_token": not self._settings.worker_token}
        environment = {
            **defaults,
            **os.environ,
            **{variable_name(name): as_text(value) for name, value in settings.items()},
            SUPERVISOR_PID: str(os.getpid()),
            "HF_HUB_OFFLINE": "1",  # everything has been downloaded
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        command = [sys.executable, "-P", "-m", "triptych_cli", role]
        self.children.append(Child(role, address, command, environment))
        return self.children[-1]

    def _reserve_port(self) -> int:
        """Hold a free port for a child.

        It is bound but not listening, so the child can take it, and no connection gets it first.
        """
        reservation = self._reservations.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((LOOPBACK, 0))
        return int(reservation.getsockname()[1])


def _stop(children: list[Child], seconds: float, word: int = DRAIN_SIGNAL) -> None:
    """Tell the children to drain or to end, and kill any that outlasts the time."""
    for child in children:
        child.process.send_signal(word)
    deadline = time.monotonic() + seconds
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
        child.process.kill()
