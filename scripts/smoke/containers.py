"""Runs a command in a container on the host's network, with Docker or with buildah."""

import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

STOP_SECONDS = 45


@dataclass
class Containers:
    """Starts containers that all have the same mounts and variables."""

    builder: str
    mounts: list[str]  # HOST:CONTAINER
    variables: list[str]  # NAME=VALUE

    @contextmanager
    def running(
        self, image: str, command: list[str], log: Path
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Run `command` until the block ends, and then remove its container."""
        name = f"triptych-smoke-{secrets.token_hex(4)}"
        options = [
            *(f"--volume={mount}" for mount in self.mounts),
            *(f"--env={variable}" for variable in self.variables),
        ]
        create = self._buildah if Path(self.builder).name == "buildah" else self._docker
        with create(name, image, options, command) as start, log.open("wb") as output:
            process = subprocess.Popen(
                start, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
            )
            try:
                yield process
            finally:
                process.terminate()  # both programs pass the signal on
                process.wait(STOP_SECONDS)

    @contextmanager
    def _docker(
        self, name: str, image: str, options: list[str], command: list[str]
    ) -> Iterator[list[str]]:
        program, *arguments = command
        flags = ["--pull=never", "--network=host", "--init", f"--entrypoint={program}", *options]
        self._call("create", f"--name={name}", *flags, image, *arguments)
        try:
            yield [self.builder, "start", "--attach", name]
        finally:
            self._call("rm", "--force", name)

    @contextmanager
    def _buildah(
        self, name: str, image: str, options: list[str], command: list[str]
    ) -> Iterator[list[str]]:
        self._call("from", f"--name={name}", "--pull-never", image)
        try:
            # A chroot has the host's network, and needs no container runtime or cgroups.
            yield [self.builder, "run", "--isolation=chroot", *options, name, "--", *command]
        finally:
            self._call("rm", name)

    def _call(self, *arguments: str) -> None:
        subprocess.run([self.builder, *arguments], check=True, stdout=subprocess.DEVNULL)
