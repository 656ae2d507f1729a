"""`triptych batch`: its throughput against the best fixed concurrency, and its memory.

Run it as `python -m benchmarks.batch`. It starts its own stack, by default with a tiny Qwen2.5-VL,
whose speed makes the client's own costs show most.
"""

import argparse
import asyncio
import base64
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from PIL import Image

from tests.support.checkpoints import build
from triptych_cli.supervisor import Supervisor, UpSettings
from triptych_cli.up import running_stack

CONCURRENCIES = (4, 16, 64, 256)
PROMPT = "What is this?"
SIDE = 56
LARGE_FILES, LARGE_FILE_BYTES = 16, 25 * 10**6
# A child's own peak. Its `ru_maxrss` would start from the size of this process, which has torch.
MEASURED_COMMAND = """
import atexit, pathlib, re
from triptych_cli.main import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
main()
"""


def make_folder(folder: Path, count: int, distinct: bool, size: int | None = None) -> Path:
    """Pictures of noise. A PNG may be followed by anything, so zeros bring one up to `size`."""
    folder.mkdir()
    for number in range(count):
        path = folder / f"{number:06}.png"
        pixels = random.Random(number if distinct else 0).randbytes(3 * SIDE * SIDE)
        Image.frombytes("RGB", (SIDE, SIDE), pixels).save(path, compress_level=0)
        with path.open("ab") as file:
            file.truncate(size)
    return folder


def run_batch(stack: Supervisor, folder: Path, max_tokens: int) -> tuple[float, float]:
    """The whole command's seconds, and its peak memory in MB."""
    output = folder.with_suffix(".jsonl")
    arguments = [folder, "-o", output, "--gateway", stack.gateway.address, "--prompt", PROMPT]
    arguments += ["--detail=low", f"--max-tokens={max_tokens}"]
    command = [sys.executable, "-c", MEASURED_COMMAND, "batch", *map(str, arguments)]
    started = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if result.returncode:
        sys.exit(result.stderr)
    output.unlink()
    return seconds, int(result.stdout) * 1024 / 1e6


async def run_fixed(url: str, files: list[Path], concurrency: int, max_tokens: int) -> float:
    """The seconds that a plain script takes, with no time to start and no results to write."""
    pending = iter(files)

    async def work() -> None:
        async with httpx2.AsyncClient(timeout=None, trust_env=False, verify=False) as http:
            for file in pending:
                data = f"data:;base64,{base64.b64encode(file.read_bytes()).decode()}"
                image = {"type": "image_url", "image_url": {"url": data, "detail": "low"}}
                messages = [{"role": "user", "content": [image, {"type": "text", "text": PROMPT}]}]
                body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
                (await http.post(f"{url}/v1/chat/completions", json=body)).raise_for_status()

    started = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(concurrency)))
    return time.perf_counter() - started


def compare_throughput(stack: Supervisor, scratch: Path, count: int, max_tokens: int) -> None:
    folder = make_folder(scratch / "throughput", count, distinct=True)
    files = sorted(folder.iterdir())
    asyncio.run(run_fixed(stack.url, files[: count // 10], 16, max_tokens))  # to warm up
    rates = []
    with stack.client() as client:
        for concurrency in CONCURRENCIES:
            client.clear_caches()
            rates.append(count / asyncio.run(run_fixed(stack.url, files, concurrency, max_tokens)))
            print(f"{concurrency} at once: {rates[-1]:.2f} files/s", flush=True)
        client.clear_caches()
    rate = count / run_batch(stack, folder, max_tokens)[0]
    print(f"batch: {rate:.2f} files/s, {rate / max(rates):.2f} times the best", flush=True)


def compare_memory(stack: Supervisor, scratch: Path, count: int) -> None:
    """The pictures are alike and get one token each, so that the stack answers many quickly."""
    folders = {
        f"{count // 10:,} files": make_folder(scratch / "few", count // 10, distinct=False),
        f"{count:,} files": make_folder(scratch / "many", count, distinct=False),
        f"{LARGE_FILES} files of {LARGE_FILE_BYTES // 10**6} MB": make_folder(
            scratch / "large", LARGE_FILES, distinct=False, size=LARGE_FILE_BYTES
        ),
    }
    peaks = []
    for name, folder in folders.items():
        seconds, megabytes = run_batch(stack, folder, max_tokens=1)
        peaks.append(megabytes)
        ratio = megabytes / peaks[0]
        print(f"{name}: {megabytes:.0f} MB, {ratio:.2f} times, in {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="in place of the tiny one")
    parser.add_argument("--throughput-files", type=int, default=500, help="0 skips that part")
    parser.add_argument("--memory-files", type=int, default=10_000, help="0 skips that part")
    parser.add_argument("--max-tokens", type=int, default=32)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        scratch = Path(name)
        model = arguments.model or build("qwen2_5_vl", scratch / "model", 0)
        with running_stack(UpSettings(model=model, http_port=0, grpc_port=0)) as stack:
            if arguments.throughput_files:
                compare_throughput(stack, scratch, arguments.throughput_files, arguments.max_tokens)
            if arguments.memory_files:
                compare_memory(stack, scratch, arguments.memory_files)


if __name__ == "__main__":
    main()
