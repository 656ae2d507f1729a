"""Triptych's own cost for each token, which a tiny model leaves in plain view.

Run it as `python -m benchmarks.overhead`.
"""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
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
from triptych.memory.pool import Pool
from triptych.protocol.block_keys import BlockKeys
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.batch import Batch
from triptych.runner.executor import DeviceExecutor
from triptych.runner.sampling.transcript import Transcript
from triptych_cli.supervisor import Supervisor, UpSettings
from triptych_cli.up import running_stack

ROUNDS = 3
STREAMS, TOKENS = 256, 200
LETTERS = range(64, 90)  # in the tiny vocabulary; every token then makes text, and so an event
PROMPT_TOKENS, BLOCK_SIZE = 500, 16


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


async def measure_gateway(stack: Supervisor) -> None:
    gateway = psutil.Process(stack.gateway.process.pid)
    print(
        "| Front | Tokens for each CPU second of the gateway | Tokens in a message |\n|---|---|---|"
    )
    async with AsyncClient(stack.gateway.address) as client:
        for front in ("HTTP", "gRPC"):
            rates, messages = [], 0
            for _ in range(ROUNDS):
                before = sum(gateway.cpu_times()[:2])
                streams = (
                    stream_over_http(stack, at) if front == "HTTP" else stream_over_grpc(client, at)
                    for at in range(STREAMS)
                )
                messages += sum(await asyncio.gather(*streams))
                rates.append(STREAMS * TOKENS / (sum(gateway.cpu_times()[:2]) - before))
            packing = ROUNDS * STREAMS * TOKENS / messages
            print(f"| {front} | {statistics.median(rates):,.0f} | {packing:.2f} |")


def no_model(batch: Batch) -> Tensor:
    return torch.zeros(len(batch.logit_indices), 16)


async def step_seconds(size: int) -> float:
    """Scheduling, packing, sampling and delivery, with the forward pass left out."""
    blocks = size * ((PROMPT_TOKENS + TOKENS) // BLOCK_SIZE + 1)
    kv = Pool("kv", blocks, {"kv": (1,)}, torch.float32, torch.device("cpu"))
    executor = DeviceExecutor(no_model, kv, ThreadPoolExecutor(1), BLOCK_SIZE)
    engine = Engine(executor, kv.allocator, BLOCK_SIZE, BatchLimits(size, size, size))
    running = asyncio.create_task(engine.run())

    async def answer(sequence: Sequence) -> None:
        async for _ in engine.generate(sequence):
            pass

    async with AsyncExitStack() as held:
        sequences = []
        for number in range(size):
            sampling = SamplingParams(TOKENS, seed=0, temperature=0)
            transcript = Transcript([number] * PROMPT_TOKENS, PROMPT_TOKENS, sampling, frozenset())
            positions = [list(range(PROMPT_TOKENS))]
            sequences.append(
                sequence := Sequence(transcript, positions, BlockKeys(BLOCK_SIZE, "", {}))
            )
            await held.enter_async_context(engine.admit(sequence))
            sequence.computed = PROMPT_TOKENS - 1
        started = time.perf_counter()
        await asyncio.gather(*map(answer, sequences))
        seconds = time.perf_counter() - started
    running.cancel()
    return seconds / engine.steps


async def measure_bookkeeping() -> None:
    print("\n| Batch | A step's bookkeeping, ms | For each sequence, µs |\n|---|---|---|")
    for size in (16, 64, 256, 1024):
        seconds = statistics.median([await step_seconds(size) for _ in range(ROUNDS)])
        print(f"| {size} | {seconds * 1e3:.2f} | {seconds / size * 1e6:.1f} |")


def main() -> None:
    with TemporaryDirectory() as folder:
        model = build("llava", Path(folder))
        settings = UpSettings(
            model=model, http_port=0, grpc_port=0, threads=1, kv_pool_tokens=STREAMS * 256
        )
        with running_stack(settings) as stack:
            asyncio.run(measure_gateway(stack))
    torch.set_num_threads(1)
    asyncio.run(measure_bookkeeping())


if __name__ == "__main__":
    main()
