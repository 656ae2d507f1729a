"""Start a stack, answer one request, and measure the CPU and memory that it then uses idle."""

import time

import psutil

from triptych import Client
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

SECONDS = 30
PHOTOGRAPH = "examples/astronaut.jpg"


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    with running_stack(UpSettings(http_port=0, grpc_port=0)) as stack:
        with Client(stack.gateway.address) as client:
            client.generate("What is this?", images=[PHOTOGRAPH], detail="low", max_tokens=8)
        time.sleep(1)
        processes = [psutil.Process(), *psutil.Process().children()]
        before = cpu_seconds(processes)
        for _ in range(SECONDS * 2):
            stack.check()
            time.sleep(0.5)
        share = (cpu_seconds(processes) - before) / SECONDS
        memory = sum(process.memory_full_info().pss for process in processes)
    print(f"idle: {share:.1%} of a core, {memory / 1e9:.2f} GB (PSS), supervisor included")


if __name__ == "__main__":
    main()
