"""What a long video costs beside a short one, and how long a video pauses a running answer.

Run it as `python -m benchmarks.video`. The first run makes its clips, and keeps them in the cache.
"""

import argparse
import asyncio
import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import numpy as np
import psutil

from tests.support import clips
from triptych import Client
from triptych.media.sandbox.pool import ReaderFile, ReaderPool
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
CACHE = Path("~/.cache/triptych/benchmark-clips").expanduser()
FPS, PIECE_SECONDS, KEYFRAME_SECONDS = 30, 4, 2
SAMPLED_FRAMES = 32
PROBE_SECONDS = 0.02
MB = 10**6


class Cost(NamedTuple):
    """What one piece of work took."""

    seconds: float
    peak_megabytes: float


def cached_clip(seconds: int, height: int, kilobits: int) -> bytes:
    """One short piece over and over, since copying packets is far quicker than encoding them."""
    path = CACHE / f"{height}p-{kilobits}k-{seconds}s.mp4"
    if not path.exists():
        if seconds == PIECE_SECONDS:
            size, gop = (height * 16 // 9, height), KEYFRAME_SECONDS * FPS
            options = {"preset": "veryfast", "b": f"{kilobits}k"}
            data = clips.video(seconds * FPS, size, FPS, gop=gop, options=options)
        else:
            piece = cached_clip(PIECE_SECONDS, height, kilobits)
            data = clips.remuxed([piece] * (seconds // PIECE_SECONDS))
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return path.read_bytes()


def resident_megabytes(processes: list[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / MB


def cost_of(work: Callable[[], object]) -> Cost:
    """Its time, and the most that all of this process's descendants held while it ran."""
    peak, started = 0.0, time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while not working.done():
            peak = max(peak, resident_megabytes(psutil.Process().children(recursive=True)))
            time.sleep(PROBE_SECONDS)
        working.result()
    return Cost(time.perf_counter() - started, peak)


def print_row(name: str, first: float, second: float, digits: int) -> None:
    figures = f"{first:,.{digits}f} | {second:,.{digits}f} | {second / first:.2f}"
    print(f"| {name} | {figures} |", flush=True)


def reader_cost(data: bytes) -> Cost:
    """In a new reader process, which has already loaded its libraries."""
    pool = ReaderPool(timeout_seconds=600)

    async def read(data: bytes) -> None:
        video = ReaderFile(pool, "triptych.media.video.file:VideoFile", data)
        header = await video.call("header")
        indices = np.linspace(0, header.frames - 1, SAMPLED_FRAMES, dtype=int).tolist()
        await video.call("frames", indices)
        video.close()

    asyncio.run(read(clips.video()))
    cost = cost_of(lambda: asyncio.run(read(data)))
    for reader in psutil.Process().children():
        reader.kill()
        reader.wait()
    return cost


def ask_about(client: Client, video: bytes, frames: int) -> None:
    options = {"num_frames": frames}
    client.generate("What happens?", videos=[video], mm_processor_kwargs=options, max_tokens=1)


def measure_lengths(short: bytes, long: bytes) -> None:
    """The stack's model is tiny, so that what it takes is what the video takes."""
    # Only here, since a stack cannot start in a process that has imported just part of torch.
    from tests.support import checkpoints

    print_row("File, MB", len(short) / MB, len(long) / MB, 0)
    first, second = reader_cost(short), reader_cost(long)
    print_row("Reading, s", first.seconds, second.seconds, 1)
    print_row("The reader's peak, MB", first.peak_megabytes, second.peak_megabytes, 0)
    with TemporaryDirectory() as folder:
        model = checkpoints.build("smolvlm", Path(folder))
        settings = UpSettings(model=model, http_port=0, grpc_port=0, media_timeout_seconds=600)
        with running_stack(settings) as stack, stack.client() as client:
            ask_about(client, clips.video(), 2)
            idle = resident_megabytes(psutil.Process().children(recursive=True))
            first = cost_of(partial(ask_about, client, short, SAMPLED_FRAMES))
            second = cost_of(partial(ask_about, client, long, SAMPLED_FRAMES))
    print_row("A whole request, s", first.seconds, second.seconds, 1)
    print_row("The stack's peak, MB", first.peak_megabytes, second.peak_megabytes, 0)
    print_row("Of that, growth, MB", first.peak_megabytes - idle, second.peak_megabytes - idle, 0)


def longest_pause(client: Client, video: bytes, frames: int) -> float:
    """The longest wait between two pieces of an answer that runs for as long as the video takes."""
    answer = client.stream("Tell me a story.", max_tokens=4000, ignore_eos=True, temperature=0)
    with closing(answer), ThreadPoolExecutor(1) as thread:
        next(answer)
        arrivals = [time.perf_counter()]
        asking = thread.submit(ask_about, client, video, frames)
        while not asking.done():
            next(answer)
            arrivals.append(time.perf_counter())
        asking.result()
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def median_pause(topology: Literal["e+p+d", "epd"], model: str, frames: int, rounds: int) -> float:
    settings = UpSettings(model=model, topology=topology, http_port=0, grpc_port=0)
    # Each round has a new video, or the caches would spare the encoder.
    videos = [clips.video(frames * 8, (640, 360), seed=seed) for seed in range(rounds)]
    with running_stack(settings) as stack, stack.client() as client:
        ask_about(client, clips.video(), 1)
        return statistics.median(longest_pause(client, video, frames) for video in videos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["lengths", "pauses"])
    parser.add_argument("--height", type=int, default=1080, help="of the two clips, in pixels")
    parser.add_argument("--kilobits", type=int, default=1000, help="in each of their seconds")
    parser.add_argument("--model", default=MODEL, help="for the pauses")
    parser.add_argument("--frames", type=int, default=4, help="of the video beside the answer")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median is reported")
    flags = parser.parse_args()

    if flags.only != "pauses":
        short, long = (cached_clip(seconds, flags.height, flags.kilobits) for seconds in (60, 600))
        title = f"{SAMPLED_FRAMES} frames of {flags.height}p"
        print(f"| {title} | 1 minute | 10 minutes | Ratio |\n|---|---|---|---|")
        measure_lengths(short, long)
    if flags.only != "lengths":
        together = median_pause("epd", flags.model, flags.frames, flags.rounds)
        apart = median_pause("e+p+d", flags.model, flags.frames, flags.rounds)
        print(f"\n| Beside {flags.frames} frames | `epd` | `e+p+d` | Ratio |\n|---|---|---|---|")
        print_row("An answer's longest pause, s", together, apart, 3)


if __name__ == "__main__":
    main()
