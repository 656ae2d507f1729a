"""Carries out the engine's plans on the device's thread."""

import asyncio
import time
from concurrent.futures import Executor

import torch

from triptych.memory.pool import Pool
from triptych.runner.batch import pack
from triptych.runner.interface import Runner
from triptych.runner.plan import AnySequence, Plan, StepResult
from triptych.runner.sampling.sampler import sample


class DeviceExecutor:
    """A `StepExecutor` that swaps blocks, runs the model and samples, off the event loop."""

    def __init__(self, runner: Runner, kv: Pool, thread: Executor, block_size: int) -> None:
        self._runner = runner
        self._kv = kv
        self._thread = thread
        self._block_size = block_size

    async def execute(self, plan: Plan[AnySequence]) -> StepResult[AnySequence]:
        return await asyncio.wrap_future(self._thread.submit(self._execute, plan))

    async def check_device(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._kv.synchronize))

    @torch.inference_mode()
    def _execute(self, plan: Plan[AnySequence]) -> StepResult[AnySequence]:
        self._swap(plan)
        result = self._forward(plan) if plan.chunks else StepResult()
        self._kv.synchronize()
        return result

    def _swap(self, plan: Plan[AnySequence]) -> None:
        blocks = self._kv.rows
        for sequence, block_table in plan.swap_out:
            sequence.swapped = blocks[block_table].cpu()
        for sequence in plan.swap_in:
            if (saved := sequence.swapped) is not None:
                blocks[sequence.block_table[: len(saved)]] = saved.to(blocks.device)
                sequence.swapped = None

    def _forward(self, plan: Plan[AnySequence]) -> StepResult[AnySequence]:
        started = time.perf_counter()
        batch = pack(plan.chunks, self._block_size, self._kv.rows.device)
        logits = self._runner(batch)
        sequences = [chunk.sequence for chunk in plan.chunks if chunk.samples]
        tokens = sample(logits, [sequence.transcript for sequence in sequences])
        sampled = dict(zip(sequences, tokens, strict=True))
        return StepResult(sampled, time.perf_counter() - started)
