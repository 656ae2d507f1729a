"""Carries out the engine's plans on the device's thread."""

import asyncio
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from itertools import islice, zip_longest
from weakref import WeakValueDictionary

import torch

from triptych.memory.pool import Pool
from triptych.runner.batch import pack
from triptych.runner.interface import Runner
from triptych.runner.plan import AnySequence, Chunk, Plan, StepResult, SwapIn, SwapOut
from triptych.runner.sampling.sampler import sample

logger = logging.getLogger(__name__)


class DeviceExecutor:
    """A `StepExecutor` that swaps blocks, runs the model and samples, off the event loop.

    An error is traced to the sequence that causes it, so that the rest of its batch goes on.
    """

    def __init__(self, runner: Runner, kv: Pool, thread: Executor, block_size: int) -> None:
        self._runner = runner
        self._kv = kv
        self._thread = thread
        self._block_size = block_size
        # The swapped blocks by their keys, so that the many answers to a prompt save it only once.
        self._saved_blocks: WeakValueDictionary[bytes, torch.Tensor] = WeakValueDictionary()

    async def execute(self, plan: Plan[AnySequence]) -> StepResult[AnySequence]:
        return await asyncio.wrap_future(self._thread.submit(self._execute, plan))

    @torch.inference_mode()
    def _execute(self, plan: Plan[AnySequence]) -> StepResult[AnySequence]:
        result = StepResult[AnySequence]()
        for swap_out in plan.swap_out:
            with self._failing_alone(swap_out.sequence, result):
                self._swap_out(swap_out)
        for swap_in in plan.swap_in:
            with self._failing_alone(swap_in.sequence, result):
                self._swap_in(swap_in)
        if chunks := [chunk for chunk in plan.chunks if chunk.sequence not in result.failed]:
            started = time.perf_counter()
            self._run_or_split(chunks, result)
            result.seconds = time.perf_counter() - started
        self._kv.synchronize()
        return result

    def _swap_out(self, swap: SwapOut[AnySequence]) -> None:
        saved = []
        for block, key in zip_longest(swap.blocks, swap.keys):
            contents = self._saved_blocks.get(key) if key else None
            if contents is None:
                contents = self._kv.rows[block].to("cpu", copy=True)
            if key:
                self._saved_blocks[key] = contents
            saved.append(contents)
        swap.sequence.swapped = saved

    def _swap_in(self, swap: SwapIn[AnySequence]) -> None:
        sequence = swap.sequence
        blocks = zip(sequence.block_table, sequence.swapped or (), strict=False)
        for block, contents in islice(blocks, swap.cached_blocks, None):
            self._kv.rows[block].copy_(contents)
        sequence.swapped = None

    def _run_or_split(
        self, chunks: list[Chunk[AnySequence]], result: StepResult[AnySequence]
    ) -> None:
        """Run the chunks together or, if that raises, in halves, until the cause is alone.

        A chunk can run twice: it fills the same slots again, and draws the same token.
        """
        if len(chunks) == 1:
            with self._failing_alone(chunks[0].sequence, result):
                self._run(chunks, result)
            return
        try:
            self._run(chunks, result)
            return
        except Exception as error:
            logger.warning("a step of %d sequences is split after %s", len(chunks), repr(error))
        # Outside the handler, whose traceback would hold the memory that the halves need.
        self._check_device()
        middle = len(chunks) // 2
        self._run_or_split(chunks[:middle], result)
        self._run_or_split(chunks[middle:], result)

    def _run(self, chunks: list[Chunk[AnySequence]], result: StepResult[AnySequence]) -> None:
        batch = pack(chunks, self._block_size, self._kv.rows.device)
        logits = self._runner(batch)
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        tokens = sample(logits, [sequence.transcript for sequence in sequences])
        result.sampled.update(zip(sequences, tokens, strict=True))

    @contextmanager
    def _failing_alone(
        self, sequence: AnySequence, result: StepResult[AnySequence]
    ) -> Iterator[None]:
        """Record an error in the block as this sequence's, unless it has broken the device."""
        try:
            yield
        except Exception as error:
            logger.exception("a step failed")
            self._check_device()
            result.failed[sequence] = str(error) or repr(error)

    def _check_device(self) -> None:
        """After some errors a GPU fails every call. This then raises, which ends the worker."""
        self._kv.synchronize()
