"""A gateway, two prefill workers and a decode worker, each on a host of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.support.namespaces.network import Network
from tests.support.processes import TRIPTYCH, by_module, wait_until
from tests.support.tools import output

WORKERS = ("prefill-1", "prefill-2", "decode")
RECOVERY_SECONDS = 3
GATEWAY_FLAGS = [
    "--prefill-addresses=prefill:50062",
    "--decode-addresses=decode:50063",
    "--encoder-addresses=",
    "--no-api-key",
    f"--recovery-seconds={RECOVERY_SECONDS}",
]
ASK = """
import secrets, triptych
try:
    options = {"temperature": 0, "max_tokens": 40, "min_tokens": 40}
    options["cache_salt"] = secrets.token_hex()
    print(triptych.Client("gateway:50051").generate("Hi", **options).token_ids)
except triptych.TriptychError as error:
    print(error.code, error)
"""


class SplitStack:
    def __init__(self, network, processes):
        self.network = network
        self.processes = processes  # by host

    def ask(self):
        """The answer's ids, or the error."""
        return output(*self.network.command("gateway", sys.executable, "-c", ASK), timeout=60)

    def log(self, host):
        return (self.network.folder / f"{host}.log").read_text()

    def workers(self):
        command = self.network.command("gateway", TRIPTYCH, "status", "--json")
        return json.loads(subprocess.run(command, capture_output=True).stdout)["workers"]

    def rows_in_use(self):
        return sum(pool["used_rows"] for each in self.workers() for pool in each["pools"].values())

    def check_partitions(self, cause):
        """One cut link is routed around, two are a clear error, and healing frees all."""
        [expected] = {self.ask() for _ in range(2)}  # once through each, so both are connected
        assert expected.startswith("[")
        with self.network.partition("prefill-1", "decode"):
            assert [self.ask() for _ in range(2)] == [expected] * 2
            assert "avoiding the link" in self.log("gateway")
            with self.network.partition("prefill-2", "decode"):
                error = self.ask()
        assert error.startswith("UNAVAILABLE still failing after 3 s (--recovery-seconds): decode")
        assert cause in error
        time.sleep(RECOVERY_SECONDS)  # and then neither link is avoided
        wait_until(lambda: self.rows_in_use() == 0, seconds=60)
        assert [self.ask() for _ in range(2)] == [expected] * 2


@contextmanager
def split_stack(model, folder, *worker_flags, python=sys.executable, **environment):
    # Not this process's variables, which keep UCX on loopback.
    machine = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], "OMP_NUM_THREADS": "1"}
    common = [f"--model={model}", "--host=0.0.0.0"]
    flags = [*common, "--device=cpu", "--allowed-peers=172.30.0.0/24", *worker_flags]
    commands = {"gateway": [TRIPTYCH, "gateway", *common, *GATEWAY_FLAGS]}
    for host in WORKERS:
        commands[host] = [*by_module(python), host.partition("-")[0], *flags]
    with Network(folder) as network:
        for host in commands:
            network.add_host(host)
        network.name("prefill", "prefill-1", "prefill-2")
        processes = {
            host: network.start(host, *command, isolated=True, env=machine | environment)
            for host, command in commands.items()
        }
        stack = SplitStack(network, processes)
        wait_until(lambda: stack.log("gateway").count(": ready") == len(WORKERS), seconds=600)
        yield stack
