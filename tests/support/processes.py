"""Runs the `triptych` command as a user does."""

import os
import re
import subprocess
import sys
import time
import venv
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
TRIPTYCH = str(Path(sys.executable).with_name("triptych"))


def by_module(python=sys.executable):
    """The command as a module, so that a checkout needs no installing."""
    return [python, "-P", "-m", "triptych_cli"]


def run(*arguments, command=TRIPTYCH, cwd=None, stdin=subprocess.DEVNULL, **environment):
    return subprocess.run(
        [command, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=200,
        cwd=cwd,
        stdin=stdin,
        env=os.environ | {"COLUMNS": "200"} | environment,
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the wait timed out"
        time.sleep(0.1)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def signal_all(process, number):
    """A worker and its engine's processes, as when a container is paused."""
    for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)


@dataclass
class Up:
    process: subprocess.Popen
    log: Path

    def wait_until_ready(self, seconds=280):
        wait_until(
            lambda: "Try:" in self.log.read_text() or self.process.poll() is not None, seconds
        )
        output = self.log.read_text()
        assert self.process.poll() is None, output
        self.url = re.search(r"OpenAI API\s+(\S+)/v1", output)[1]
        self.address = re.search(r"gRPC\s+(\S+)", output)[1]
        return self

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def triptych_up(folder, *arguments, command=None, **environment):
    program = [command] if command else by_module()
    log = folder / "up.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*program, "up", "--http-port=0", "--grpc-port=0", "--device=cpu", *arguments],
            stdout=output,
            stderr=output,
            cwd=folder,
            env=os.environ | environment,
        )
    try:
        yield Up(process, log)
    finally:
        process.terminate()
        process.wait(30)


def install(folder, *arguments):
    venv.create(folder)
    pip = ["pip", "--python", folder / "bin/python", "install"]
    if "--no-deps" not in arguments:  # with dependencies, pip takes a minute longer
        pip = ["uv", "pip", "install", "--python", folder, "--reinstall-package=triptych"]
    subprocess.run([sys.executable, "-m", *pip, "--quiet", *arguments], check=True)
    return folder / "bin/triptych"
