"""A default stack's time to start, its memory over 1,000 requests, and its CPU when idle."""

import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
from PIL import Image

from triptych import Client
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

REQUESTS, REPORTS, CLIENTS = 1000, 5, 8
NEW_IMAGE_EVERY = 40
IDLE_SECONDS = 30
PHOTOGRAPH = "examples/astronaut.jpg"


def ask(client: Client, number: int) -> None:
    """No two prompts are alike, and one in ten has an image."""
    images = []
    if number % 10 == 0:
        side = 500 - number // NEW_IMAGE_EVERY
        Image.open(PHOTOGRAPH).crop((0, 0, side, side)).save(file := io.BytesIO(), "PNG")
        images.append(file.getvalue())
    text = f"Case {random.Random(number).random():.4f}. What is this?"
    client.generate(text, images=images, detail="low", max_tokens=4, temperature=0)


def gigabytes(processes: list[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes) / 1e9


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    supervisor = psutil.Process()
    with running_stack(UpSettings(http_port=0, grpc_port=0)) as stack, stack.client() as client:
        print(f"Healthy after {time.time() - supervisor.create_time():.0f} s")
        services, share = supervisor.children(), REQUESTS // REPORTS
        print(f"0 requests: {gigabytes(services):.2f} GB (PSS) in the four services")
        with ThreadPoolExecutor(CLIENTS) as pool:
            for done in range(share, REQUESTS + 1, share):
                list(pool.map(partial(ask, client), range(done - share, done)))
                print(f"{done} requests: {gigabytes(services):.2f} GB")
        before = cpu_seconds([supervisor, *services])
        for _ in range(IDLE_SECONDS * 4):
            stack.check()
            time.sleep(0.25)
        used = (cpu_seconds([supervisor, *services]) - before) / IDLE_SECONDS
    print(f"Idle: {used:.1%} of a core, supervisor included")


if __name__ == "__main__":
    main()
