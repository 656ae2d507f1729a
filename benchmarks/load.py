"""What a large request costs a small one, and how a request's cost grows with its size.

Run it as `python -m benchmarks.load`. The model is tiny, so that what shows is the server's own.
"""

import argparse
import io
import json
import secrets
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.video import MB, cached_clip, cost_of, resident_megabytes
from tests.support import checkpoints, clips, documents
from triptych import Client, message
from triptych import v1 as pb
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

CONTEXT_TOKENS = 32768
Request = dict[str, Any]


def noise(size: tuple[int, int], seed: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def image_file(size: tuple[int, int], seed: int, kind: str = "JPEG") -> bytes:
    noise(size, seed).save(file := io.BytesIO(), kind)
    return file.getvalue()


def scan(pages: int) -> bytes:
    """Of about 1 MB a page."""
    first, *rest = (noise((1190, 1400), seed) for seed in range(pages))
    first.save(file := io.BytesIO(), "PDF", resolution=144, save_all=True, append_images=rest)
    return file.getvalue()


def video_with_audio(seconds: int) -> Request:
    file = clips.with_audio(clips.video(seconds, fps=1), clips.audio(seconds))
    return {"videos": [file], "mm_processor_kwargs": {"use_audio_in_video": True, "num_frames": 2}}


def tools(count: int) -> list[pb.Tool]:
    parameters = json.dumps({"type": "object", "properties": {"city": {"type": "string"}}})
    return [pb.Tool(name=f"tool{at}", parameters=parameters) for at in range(count)]


def ask(client: Client, request: Request) -> float:
    """The seconds to its first token, with nothing cached."""
    started, request = time.perf_counter(), {"prompt": "Hi"} | request
    client.generate(**request, max_tokens=1, cache_salt=secrets.token_hex())
    return time.perf_counter() - started


def stack_processes() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def processor_seconds(client: Client) -> float:
    """Of all but the prefill worker, whose attention is quadratic in any server."""
    workers = client.status().workers
    prefill, total = [each.info.pid for each in workers if each.role == pb.STAGE_PREFILL], 0.0
    for process in (each for each in stack_processes() if each.pid not in prefill):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # with readers that have ended
    return total


def steps(client: Client, stage: "pb.Stage.ValueType") -> int:
    return sum(each.info.load.batches for each in client.status().workers if each.role == stage)


def measure_waits(client: Client) -> None:
    image, pdf = {"images": [image_file((64, 64), 0)]}, {"files": [documents.text_pdf("Hi")]}
    video = {"videos": [clips.video(4)]}
    long_video = {"videos": [cached_clip(300, 720, 3000)], "mm_processor_kwargs": {"fps": 0.5}}
    photographs = {"images": [image_file((4032, 3024), seed) for seed in range(8)]}
    slow = [{"files": [documents.slow_pdf(600, label)]} for label in range(8)]
    cases: list[tuple[str, list[Request], str, Request, pb.Stage.ValueType | None]] = [
        ("A prompt of 26,800 tokens", [{"prompt": "ab" * 13400}], "Text", {}, pb.STAGE_PREFILL),
        ("8 photographs", [photographs], "An image", image, pb.STAGE_ENCODER),
        ("A scan of 100 pages", [{"files": [scan(100)]}], "A PDF", pdf, pb.STAGE_ENCODER),
        ("A video of 300 s", [long_video], "A video", video, pb.STAGE_ENCODER),
        ("8 requests with a slow page", slow, "A PDF", pdf, None),
    ]
    print(
        "| Large | Its time, s | Its mean step, s | Small | Idle, s | Beside it, s | Longest, s |"
    )
    print("|---|---|---|---|---|---|---|")
    for large_name, large, small_name, small, stage in cases:
        idle = statistics.median(ask(client, small) for _ in range(5))
        steps_before, waits = steps(client, stage) if stage else 0, []
        with ThreadPoolExecutor(len(large)) as threads:
            running = [threads.submit(ask, client, each) for each in large]
            time.sleep(0.5)
            while not all(each.done() for each in running):
                waits.append(ask(client, small))
                time.sleep(0.5)
        seconds = max(each.result() for each in running)
        count = steps(client, stage) - steps_before - len(waits) if stage else 1
        figures = f"{idle:.2f} | {statistics.median(waits):.2f} | {max(waits):.2f}"
        row = f"{large_name} | {seconds:.1f} | {seconds / max(count, 1):.2f} | {small_name}"
        print(f"| {row} | {figures} |", flush=True)


def measure_growth(client: Client) -> None:
    def video(seconds: int, keyframes: bool) -> Request:
        size, frames = (640, 360), seconds * 30
        file = (
            cached_clip(seconds, 720, 3000)
            if keyframes
            else clips.video(frames, size, 30, gop=frames)
        )
        return {"videos": [file], "mm_processor_kwargs": {"num_frames": seconds // 2}}

    def turns(count: int) -> Request:
        pair = [message("assistant", "It rained."), message("user", "And then?")]
        return {"prompt": [message("user", "Hi"), *pair * (count // 2)]}

    kinds: list[tuple[str, int, Callable[[int], Request]]] = [
        ("Scanned pages of 1 MB", 10, lambda count: {"files": [scan(count)]}),
        ("Seconds of 720p video", 32, partial(video, keyframes=True)),
        ("Seconds of video with one keyframe", 16, partial(video, keyframes=False)),
        ("Seconds of audio in a video", 30, video_with_audio),
        ("Messages", 50, turns),
        ("Tools", 12, lambda count: {"tools": tools(count)}),
    ]
    print("\n| Input | Usual | CPU, s | At ten times, s | Ratio | Memory, MB | At ten times, MB |")
    print("|---|---|---|---|---|---|---|")
    for name, usual, make in kinds:
        seconds, megabytes = [], []
        for request in (make(usual), make(10 * usual)):
            idle = resident_megabytes(stack_processes())
            first = cost_of(partial(ask, client, request))
            megabytes.append(max(0, first.peak_megabytes - idle))
            rounds, before = max(1, int(2 / first.seconds)), processor_seconds(client)
            for _ in range(rounds):
                ask(client, request)
            seconds.append((processor_seconds(client) - before) / rounds)
        times = f"{seconds[0]:.2f} | {seconds[1]:.2f} | {seconds[1] / seconds[0]:.1f}"
        print(
            f"| {name} | {usual} | {times} | {megabytes[0]:.0f} | {megabytes[1]:.0f} |", flush=True
        )


def measure_copies(client: Client) -> None:
    """The same pixels in small files and in large ones, so that the difference is the files'."""
    ask(client, {"images": [image_file((64, 64), 0)]})
    idle, peaks, sizes = resident_megabytes(stack_processes()), [], []
    small = [image_file((3840, 2880), seed) for seed in range(6)]
    for files in (small, [image_file((3840, 2880), seed, "BMP") for seed in range(6)]):
        peaks.append(cost_of(partial(ask, client, {"images": files})).peak_megabytes - idle)
        sizes.append(sum(map(len, files)) / MB)
    print("\n| Six images of 11 megapixels | Files, MB | The stack's growth, MB |\n|---|---|---|")
    for name, size, peak in zip(("JPEG", "BMP"), sizes, peaks, strict=True):
        print(f"| {name} | {size:.0f} | {peak:.0f} |")


def long_context_model(family: str, folder: Path) -> str:
    model: str = checkpoints.build(family, folder)
    config = json.loads((path := Path(model) / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = CONTEXT_TOKENS
    path.write_text(json.dumps(config))
    return model


def main() -> None:
    parts = {"waits": measure_waits, "growth": measure_growth, "copies": measure_copies}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    only = parser.parse_args().only
    for name in [only] if only else parts:
        with TemporaryDirectory() as folder:
            model = long_context_model("gemma4" if name == "growth" else "qwen2_5_vl", Path(folder))
            settings = UpSettings(
                model=model,
                http_port=0,
                grpc_port=0,
                max_image_tokens=256,
                kv_pool_tokens=CONTEXT_TOKENS,
            )
            with running_stack(settings) as stack, stack.client() as client:
                parts[name](client)


if __name__ == "__main__":
    main()
