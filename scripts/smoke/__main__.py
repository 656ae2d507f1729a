"""Starts the services, waits until the gateway is ready, and has the questions asked."""

import argparse
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.smoke.containers import Containers

ROOT = Path(__file__).parents[2]
HOST = "127.0.0.1"
MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"  # the smallest that reads video
WORKERS = ("encoder", "prefill", "decode")
START_SECONDS = 1800  # the first run downloads the model


class SmokeFailure(Exception):
    """The images did not start, or did not answer correctly."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make smoke")
    parser.add_argument("--builder", required=True, help="docker or buildah")
    parser.add_argument("--gateway-image", required=True)
    parser.add_argument("--worker-image", required=True)
    parser.add_argument(
        "--model-cache",
        type=Path,
        default=Path.home() / ".cache/triptych/smoke",
        help="the folder that keeps the model between runs",
    )
    parser.add_argument(
        "--env", action="append", default=[], help="NAME=VALUE for every container, such as a proxy"
    )
    return parser.parse_args()


def free_ports(*names: str) -> dict[str, int]:
    with ExitStack() as held:  # all at once, so that they differ
        return {
            name: held.enter_context(socket.create_server((HOST, 0))).getsockname()[1]
            for name in names
        }


def service_flags(ports: dict[str, int]) -> dict[str, list[str]]:
    gateway = [f"--http-port={ports['http']}", "--grpc-port=0", "--image-detail=low"]
    gateway += [f"--{name}-addresses={HOST}:{ports[name]}" for name in WORKERS]
    workers = {name: [f"--port={ports[name]}", "--device=cpu"] for name in WORKERS}
    return workers | {"gateway": gateway}


def is_ready(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection(HOST, port, timeout=5)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def wait_until_ready(port: int, services: dict[str, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_ready(port):
        for name, process in services.items():
            if process.poll() is not None:
                raise SmokeFailure(f"the {name} service exited with status {process.returncode}")
        if time.monotonic() > deadline:
            raise SmokeFailure(f"the gateway was not ready after {START_SECONDS} s")
        time.sleep(0.5)


def containers_for(arguments: argparse.Namespace) -> Containers:
    models = arguments.model_cache.resolve()
    if not models.exists():
        models.mkdir(parents=True)
        models.chmod(0o777)  # the images' user is not ours
    mounts = [f"{ROOT / name}:/source/{name}:ro" for name in ("scripts", "examples")]
    # Idle threads spin only briefly, since the workers share the cores.
    variables = [f"TRIPTYCH_MODEL={MODEL}", "GOMP_SPINCOUNT=1000", *arguments.env]
    return Containers(arguments.builder, [*mounts, f"{models}:/models"], variables)


def run(arguments: argparse.Namespace, logs: Path) -> None:
    containers, ports = containers_for(arguments), free_ports("http", *WORKERS)
    start = time.monotonic()
    with ExitStack() as held:
        services = {}
        for name, flags in service_flags(ports).items():
            image = arguments.worker_image if name in WORKERS else arguments.gateway_image
            command = ["triptych", name, f"--host={HOST}", *flags]
            services[name] = held.enter_context(containers.running(image, command, logs / name))
        print(f"Starting four services with {MODEL}", flush=True)
        wait_until_ready(ports["http"], services)
        print(f"Ready after {time.monotonic() - start:.0f} s", flush=True)

        command = ["python", "/source/scripts/smoke/questions.py", f"http://{HOST}:{ports['http']}"]
        with containers.running(arguments.gateway_image, command, logs / "questions") as asking:
            if asking.wait():
                raise SmokeFailure("a question was not answered correctly")
        print((logs / "questions").read_text(), end="")


def main() -> None:
    arguments = parse_arguments()
    # An exit, unlike the signal's default, removes the containers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with TemporaryDirectory(prefix="triptych-smoke-") as logs:
        try:
            run(arguments, Path(logs))
        except (SmokeFailure, subprocess.SubprocessError, OSError) as error:
            for log in sorted(Path(logs).iterdir()):
                print(f"--- {log.name}\n{log.read_text()}", file=sys.stderr)
            sys.exit(f"The smoke test failed: {error}")
    print("The smoke test passed")


if __name__ == "__main__":
    main()
