"""Triptych's own cost for each token, which a tiny model leaves in plain view.

Run it as `python -m benchmarks.overhead`. With `--beside FOLDER`, another checkout takes turns at
the same work, and with `--gateway-workers N`, a stack with that many gateway processes.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from torch import Tensor

from tests.support.checkpoints import build
from triptych import AsyncClient
from triptych.engine.engine import Engine
from triptych.engine.scheduler import BatchLimits
from triptych.engine.sequence import Sequence
from triptych.memory.layout import CacheLayout, FullKv
from triptych.memory.pool import Pool
from triptych.protocol.block_keys import BlockKeys
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.batch import Batch
from triptych.runner.executor import DeviceExecutor
from triptych.runner.sampling.transcript import Transcript
from triptych_cli.supervisor import Supervisor, UpSettings
from triptych_cli.up import running_stack
from triptych_decode.feeds import FedAnswer, Feed

ROUNDS = 5
STREAMS, TOKENS = 256, 200
LETTERS = range(64, 90)  # in the tiny vocabulary; every token then makes text, and so an event
PROMPT_TOKENS, BLOCK_SIZE = 500, 16
BATCH_SIZES = (16, 256, 1024)
PACKAGE_FOLDERS = (
    "src",
    "cli",
    "gateway",
    "services/encoder",
    "services/prefill",
    "services/decode",
)
# Every release's copy of this file has `step_seconds`, written against its own engine.
TIME_STEPS = """
import asyncio, sys, torch
from benchmarks.overhead import step_seconds
torch.set_num_threads(1)
for size in sys.argv[1:]:
    print(asyncio.run(step_seconds(int(size))))
"""

Figures = dict[str, float]


async def stream_over_http(stack: Supervisor, number: int) -> int:
    """Counts events without parsing them, so as to leave the cores to the stack."""
    bias = ",".join(f'"{token_id}":100' for token_id in LETTERS)
    body = (
        f'{{"messages":[{{"role":"user","content":"Case {number}."}}],"stream":true,'
        f'"temperature":0,"max_tokens":{TOKENS},"logit_bias":{{{bias}}}}}'
    )
    reader, writer = await asyncio.open_connection(*stack.url.removeprefix("http://").split(":"))
    writer.write(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: triptych\r\nConnection: close\r\n"
        b"Content-Length: %d\r\n\r\n%b" % (len(body), body.encode())
    )
    reply = await reader.read()
    writer.close()
    if b'"finish_reason": "length"' not in reply:
        raise RuntimeError(reply[-500:])
    return reply.count(b'"delta": {"content"')


async def stream_over_grpc(client: AsyncClient, number: int) -> int:
    bias = dict.fromkeys(LETTERS, 100)
    stream = client.stream(f"Case {number}.", temperature=0, max_tokens=TOKENS, logit_bias=bias)
    return sum([bool(response.tokens) async for response in stream])


async def measure_streams(stack: Supervisor) -> Figures:
    processes = {each.role: psutil.Process(each.process.pid) for each in stack.children}
    figures = {}
    async with AsyncClient(stack.gateway.address) as client:
        for front in ("HTTP", "gRPC"):
            before = {role: cpu_seconds(processes[role]) for role in ("gateway", "decode")}
            streams = (
                stream_over_http(stack, at) if front == "HTTP" else stream_over_grpc(client, at)
                for at in range(STREAMS)
            )
            started = time.perf_counter()
            messages = sum(await asyncio.gather(*streams))
            figures[f"{front}: tokens a second"] = (
                STREAMS * TOKENS / (time.perf_counter() - started)
            )
            for role, seconds in before.items():
                per_token = (cpu_seconds(processes[role]) - seconds) / (STREAMS * TOKENS)
                figures[f"{front}: {role}'s CPU for a token, µs"] = per_token * 1e6
            figures[f"{front}: tokens in a message to the client"] = STREAMS * TOKENS / messages
    return figures


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


def no_model(batch: Batch) -> Tensor:
    return torch.zeros(len(batch.logit_indices), 16)


async def step_seconds(size: int) -> float:
    """Scheduling, packing, sampling and delivery, with the forward pass left out."""
    blocks = size * ((PROMPT_TOKENS + TOKENS) // BLOCK_SIZE + 1)
    kv = Pool("kv", blocks, {"kv": (1,)}, torch.float32, torch.device("cpu"))
    layout = CacheLayout([FullKv(1, 1)], BLOCK_SIZE, item_bytes=4)
    executor = DeviceExecutor(no_model, kv, ThreadPoolExecutor(1), layout)
    engine = Engine(executor, kv.allocator, layout, BatchLimits(size, size, size))
    running = asyncio.create_task(engine.run())

    feed = Feed()

    async def read_feed() -> None:
        while True:
            (await feed.next_message()).SerializeToString()

    reading = asyncio.create_task(read_feed())

    async def answer(sequence: Sequence) -> None:
        async for _ in engine.generate(sequence):
            sequence.divert = FedAnswer(feed, id(sequence)).add

    async with AsyncExitStack() as held:
        sequences = []
        for number in range(size):
            sampling = SamplingParams(TOKENS, seed=0, temperature=0)
            transcript = Transcript([number] * PROMPT_TOKENS, PROMPT_TOKENS, sampling, frozenset())
            positions = [list(range(PROMPT_TOKENS))]
            sequences.append(
                sequence := Sequence(transcript, positions, BlockKeys(BLOCK_SIZE, b"", {}))
            )
            await held.enter_async_context(engine.admit(sequence))
            sequence.computed = PROMPT_TOKENS - 1
        started = time.perf_counter()
        await asyncio.gather(*map(answer, sequences))
        seconds = time.perf_counter() - started
    running.cancel()
    reading.cancel()
    return seconds / engine.steps


def measure_bookkeeping(checkout: Path) -> Figures:
    command = [sys.executable, "-c", TIME_STEPS, *map(str, BATCH_SIZES)]
    with importing_from(checkout):
        times = subprocess.check_output(command, cwd=checkout).split()
    return {
        f"A step's bookkeeping at batch {size:,}, ms": float(seconds) * 1e3
        for size, seconds in zip(BATCH_SIZES, times, strict=True)
    }


@contextmanager
def importing_from(checkout: Path) -> Iterator[None]:
    """Processes that start in this block run that checkout's code."""
    before = os.environ.get("PYTHONPATH", "")
    os.environ["PYTHONPATH"] = os.pathsep.join(str(checkout / each) for each in PACKAGE_FOLDERS)
    try:
        yield
    finally:
        os.environ["PYTHONPATH"] = before


def print_table(rounds: dict[str, list[list[float]]], names: list[str]) -> None:
    headings = ["Figure", *names, *["Ratio"] * (len(names) - 1)]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name, by_checkout in rounds.items():
        ours, *others = map(statistics.median, by_checkout)
        cells = [ours, *others, *(ours / other for other in others)]
        print(f"| {name} | {' | '.join(f'{cell:.3g}' for cell in cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rival = parser.add_mutually_exclusive_group()
    rival.add_argument("--beside", type=Path, metavar="FOLDER")
    rival.add_argument("--gateway-workers", type=int, metavar="N")
    arguments, here = parser.parse_args(), Path(__file__).parents[1]
    rivals = {here.name: (here, 1)}  # each with its checkout and its gateway processes
    if arguments.beside:
        rivals[f"beside {arguments.beside.name}"] = arguments.beside.resolve(), 1
    if count := arguments.gateway_workers:
        rivals[f"{count} gateway processes"] = here, count
    rounds: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in rivals])
    with TemporaryDirectory() as folder, ExitStack() as running:
        model = build("llava", Path(folder))
        stacks = []
        for checkout, processes in rivals.values():
            settings = UpSettings(
                model=model,
                http_port=0,
                grpc_port=0,
                threads=1,
                kv_pool_tokens=STREAMS * 256,
                gateway_workers=processes,
            )
            with importing_from(checkout):
                stacks.append((checkout, running.enter_context(running_stack(settings))))
        for _ in range(ROUNDS):
            for index, (checkout, stack) in enumerate(stacks):
                figures = asyncio.run(measure_streams(stack))
                figures |= {} if count else measure_bookkeeping(checkout)
                for name, value in figures.items():
                    rounds[name][index].append(value)
    print_table(rounds, list(rivals))


if __name__ == "__main__":
    main()
