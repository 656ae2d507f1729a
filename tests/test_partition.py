"""Prefill and decode lose each other, while the gateway still reaches both."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.network import Network
from tests.support.processes import TRIPTYCH, wait_until
from tests.support.tools import output

ASK = """
import secrets, triptych
try:
    options = {"temperature": 0, "max_tokens": 40, "min_tokens": 40}
    options["cache_salt"] = secrets.token_hex()
    print(triptych.Client("gateway:50051").generate("Hi", **options).token_ids)
except triptych.TriptychError as error:
    print(error.code, error)
"""


@pytest.fixture(scope="module")
def network(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("partition")
    worker = ["--device=cpu", "--allowed-peers=172.30.0.0/24"]
    flags = {"prefill": worker, "decode": worker}
    flags["gateway"] = ["--prefill-addresses=prefill:50062", "--decode-addresses=decode:50063"]
    flags["gateway"] += ["--encoder-addresses=", "--recovery-seconds=3"]
    hosts = ["gateway", "prefill-1", "prefill-2", "decode"]
    # Not this process's variables, which keep UCX on loopback.
    machine = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], "OMP_NUM_THREADS": "1"}
    with Network(folder) as network:
        for host in hosts:
            network.add_host(host)
        network.name("prefill", "prefill-1", "prefill-2")
        for host in hosts:
            role = host.partition("-")[0]
            command = [TRIPTYCH, role, f"--model={tiny('llava')}", "--host=0.0.0.0", *flags[role]]
            network.start(host, *command, isolated=True, env=machine)
        wait_until(lambda: (folder / "gateway.log").read_text().count(": ready") == 3)
        yield network


def ask(network):
    return output(*network.command("gateway", sys.executable, "-c", ASK), timeout=60)


def rows_in_use(network):
    command = network.command("gateway", TRIPTYCH, "status", "--json")
    workers = json.loads(subprocess.run(command, capture_output=True).stdout)["workers"]
    return sum(pool["used_rows"] for each in workers for pool in each["pools"].values())


def test_one_cut_link_is_routed_around_two_are_a_clear_error_and_healing_frees_all(network):
    [expected] = {ask(network) for _ in range(2)}  # once through each, so both are connected
    assert expected.startswith("[")
    with network.partition("prefill-1", "decode"):
        assert [ask(network) for _ in range(2)] == [expected] * 2
        assert "trying again" in (network.folder / "gateway.log").read_text()
        with network.partition("prefill-2", "decode"):
            error = ask(network)
    assert error.startswith("UNAVAILABLE still failing after 3 s (--recovery-seconds): decode")
    assert "the ticket's owner" in error
    wait_until(lambda: rows_in_use(network) == 0, seconds=60)
    assert [ask(network) for _ in range(2)] == [expected] * 2
