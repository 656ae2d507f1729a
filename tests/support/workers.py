"""A worker as a process of its own, which a test can kill, freeze and restart."""

import os
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import grpc
import psutil

from tests.support.processes import by_module, wait_until
from triptych import v1 as pb
from triptych.rpc.addresses import free_port
from triptych.rpc.calls import CHANNEL_OPTIONS


class WorkerProcess:
    def __init__(self, role, model, folder, *flags, python=sys.executable, **environment):
        port = free_port("127.0.0.1")
        self.server = SimpleNamespace(address=f"127.0.0.1:{port}")
        self.log = folder / f"{role}-{port}.log"
        self._command = [*by_module(python), role, f"--model={model}"]
        self._command += [f"--port={port}", "--device=cpu", "--threads=1", *flags]
        self._environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
        self._channel = grpc.insecure_channel(self.server.address, CHANNEL_OPTIONS)

    def __enter__(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._environment
            )
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.__exit__()
        self.__enter__().wait_until_ready()

    def wait_until_ready(self):
        wait_until(lambda: self.answers() or self.process.poll() is not None, seconds=600)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def answers(self):
        with suppress(grpc.RpcError):
            return bool(self.describe())
        return False

    def describe(self):
        return pb.WorkerServiceStub(self._channel).Describe(pb.DescribeRequest(), timeout=10).worker

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)
