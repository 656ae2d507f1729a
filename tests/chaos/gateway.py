"""A gateway that finds the workers of a `triptych up` by name, in a hosts file of its own."""

import os
import shlex
import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.chaos.faults import ROLES
from tests.chaos.workload import ADMIN_KEY
from tests.support.processes import wait_until
from triptych import Client, TriptychError
from triptych.rpc.addresses import free_port, split_address
from triptych_cli.flags import variable_name
from triptych_cli.launch.process import SUPERVISOR_PID

LOOPBACK = "127.0.0.1"
# A gateway keeps its last answer for a name that does not resolve. So the name of a worker that has
# left leads here, where nothing listens, as it would to a replacement that has yet to start.
VACANT = "127.0.0.2"


class Hosts:
    """The hosts file, with a name for each worker. A worker is known by its port."""

    def __init__(self, path):
        self.path = path
        self._hosts = {}

    def join(self, address):
        """Returns the worker's address by name."""
        return self._point(address, LOOPBACK)

    def leave(self, address):
        self._point(address, VACANT)

    def _point(self, address, host):
        _, port = split_address(address)
        self._hosts[f"worker-{port}"] = host
        # In place and at one size, because it is mounted and being read.
        with os.fdopen(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o644), "w") as file:
            file.writelines(f"{host} {name}\n" for name, host in self._hosts.items())
        return f"worker-{port}:{port}"


class Gateway:
    """The gateway under test. With no `hosts`, it is the one that `up` started."""

    def __init__(self, process, address, url, log, hosts=None):
        self.process = process
        self.address = address
        self.url = url
        self.log = log
        self.hosts = hosts

    @classmethod
    def of(cls, up):
        [process] = [child for child in up.children() if child.cmdline()[-1] == "gateway"]
        return cls(process, up.address, up.url, up.log)


@contextmanager
def gateway_with_hosts(up, folder):
    """Starts a copy of `up`'s gateway in a mount namespace. Nothing restarts it."""
    original, hosts = Gateway.of(up).process, Hosts(folder / "hosts")
    environment = original.environ() | {SUPERVISOR_PID: str(os.getpid())}
    settings = {"unix_socket": "", "log_level": "info"}
    settings |= {"grpc_port": free_port(LOOPBACK), "http_port": free_port(LOOPBACK)}
    for name in (f"{role}_addresses" for role in ROLES):
        settings[name] = ",".join(map(hosts.join, environment[variable_name(name)].split(",")))
    environment |= {variable_name(name): str(value) for name, value in settings.items()}
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    command = _with_mounts(original.cmdline(), hosts.path, folder / "nsswitch.conf")
    log = folder / "gateway.log"
    with log.open("w") as output:
        process = psutil.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    address, url = (
        f"{LOOPBACK}:{settings['grpc_port']}",
        f"http://{LOOPBACK}:{settings['http_port']}",
    )
    try:
        wait_until(lambda: process.poll() is not None or _has_every_worker(address))
        assert process.poll() is None, log.read_text()
        yield Gateway(process, address, url, log, hosts)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def _with_mounts(command, *files):
    """The command, run where each of these files takes the place of its namesake in /etc."""
    mounts = [f"mount --bind {shlex.quote(str(file))} /etc/{file.name}" for file in files]
    as_root = ["--map-root-user"] if os.geteuid() else []
    script = " && ".join([*mounts, 'exec "$@"'])
    return ["unshare", "--mount", *as_root, "sh", "-c", script, "sh", *command]


def _has_every_worker(address):
    with suppress(TriptychError), Client(address, api_key=ADMIN_KEY, timeout=10) as client:
        status = client.status()
        return status.ready and all(each.healthy for each in status.workers)
    return False
