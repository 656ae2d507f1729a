"""Hosts in network namespaces of the test's own, joined by a bridge and cut off from all else."""

import os
import secrets
import shlex
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from tests.support.processes import ROOT
from tests.support.tools import need, output, tool


class Network(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._ip = tool("ip")
        need(os.geteuid() == 0, "network namespaces need root")
        self.folder = folder
        self.addresses = {}
        self._prefix = f"triptych-{secrets.token_hex(3)}-"
        self._names = {}
        self._write_hosts()
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self._add_namespace("switch")
        self._configure("switch", "link add bridge0 up type bridge")

    def add_host(self, host):
        self.addresses[host] = address = f"172.30.0.{len(self.addresses) + 2}"
        self._add_namespace(host)
        peer = f"peer name eth0 netns {self._prefix}{host}"
        self._configure("switch", f"link add {host} up master bridge0 type veth {peer}")
        self._configure(host, f"addr add {address}/24 dev eth0", "link set eth0 up")
        self._write_hosts()

    def name(self, name, *hosts):
        """Make a name resolve to these hosts, from now on and everywhere."""
        self._names[name] = hosts
        self._write_hosts()

    @contextmanager
    def partition(self, one, other):
        """Their packets go to a hardware address that nobody has, so neither sees an error."""
        pairs = [(one, self.addresses[other]), (other, self.addresses[one])]
        for host, address in pairs:
            self._configure(host, f"neigh replace {address} lladdr 02:00:00:00:00:01 dev eth0")
        try:
            yield
        finally:
            for host, address in pairs:
                self._configure(host, f"neigh del {address} dev eth0")

    def command(self, host, *command, isolated=False):
        """`isolated` also gives it PID and IPC namespaces of its own, as in a plain container."""
        setup = [
            f"mount --bind {shlex.quote(str(self.folder / name))} /etc/{name}"
            for name in ("hosts", "resolv.conf")
        ]
        script = " && ".join([*setup, f"hostname {host}", 'exec "$@"'])
        own = ["--pid", "--ipc", "--fork", "--mount-proc"] if isolated else []
        enter = [self._ip, "netns", "exec", self._prefix + host, "unshare", "--uts", *own]
        return [*enter, "sh", "-c", script, "sh", *map(str, command)]

    def start(self, host, *command, isolated=False, env=None):
        with (self.folder / f"{host}.log").open("a") as log:
            process = subprocess.Popen(
                self.command(host, *command, isolated=isolated),
                stdout=log,
                stderr=log,
                env=env,
                cwd=ROOT,
                process_group=0,
            )
        self.callback(_end, process)
        return process

    def _add_namespace(self, host):
        output(self._ip, "netns", "add", self._prefix + host)
        self.callback(output, self._ip, "netns", "delete", self._prefix + host)
        self._configure(host, "link set lo up")

    def _configure(self, host, *commands):
        for command in commands:
            output(self._ip, "-n", self._prefix + host, *command.split())

    def _write_hosts(self):
        lines = [f"{address} {host}" for host, address in self.addresses.items()]
        for name, hosts in self._names.items():
            lines += [f"{self.addresses[host]} {name}" for host in hosts]
        # In place and at one size, because it is mounted and being read.
        with os.fdopen(os.open(self.folder / "hosts", os.O_CREAT | os.O_WRONLY), "w") as file:
            file.write("\n".join(["127.0.0.1 localhost", *lines]).ljust(2000, "\n"))


def _end(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
