"""The step loop.

The event loop owns the scheduler, the allocator and every sequence. One thread does the
arithmetic of one plan at a time, and while it does, nothing that the plan names is changed or
freed.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager

import torch

from triptych.engine.batch import pack
from triptych.engine.runner import Runner
from triptych.engine.sampler import Choice, sample
from triptych.engine.scheduler import Chunk, Limits, Plan, Scheduler
from triptych.engine.sequence import EVERYTHING, Sequence, State
from triptych.engine.transcript import Token
from triptych.errors import TriptychError, Unavailable
from triptych.memory.pool import Pool
from triptych.telemetry.tracing import span

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        runner: Runner,
        kv: Pool,
        thread: Executor,
        block_size: int,
        limits: Limits,
    ) -> None:
        self.scheduler = Scheduler(kv.allocator, block_size, limits)
        self.steps = 0
        self.preemptions = 0
        self.tokens_computed = 0
        self.prompt_seconds = self.answer_seconds = 0.0
        self._runner = runner
        self._kv = kv
        self._thread = thread
        self._block_size = block_size
        self._leaving: set[Sequence] = set()
        self._work = asyncio.Event()
        kv.allocator.on_free = self._work.set

    @asynccontextmanager
    async def admit(self, sequence: Sequence) -> AsyncIterator[None]:
        """Wait until the sequence has its blocks. They are freed after the step in progress."""
        self.scheduler.add(sequence)
        self._work.set()
        try:
            with span("queue"):
                await sequence.admitted.wait()
            if sequence.state is State.ENDED and isinstance(
                error := sequence.outputs.get_nowait(), Exception
            ):
                raise error
            yield
        finally:
            self._leaving.add(sequence)
            self._work.set()

    def start(self, sequence: Sequence, loaded: int = EVERYTHING) -> None:
        """Let an admitted sequence run, as far as its inputs are in place."""
        sequence.loaded = loaded
        if sequence.state is State.LOADING:
            sequence.state = State.RUNNING
        self._work.set()

    async def generate(self, sequence: Sequence) -> AsyncIterator[list[Token]]:
        """Start a sequence whose inputs are all in place. Yields all the tokens that wait."""
        self.start(sequence)
        while sequence.state is not State.ENDED or not sequence.outputs.empty():
            outputs = [await sequence.outputs.get()]
            while not sequence.outputs.empty():
                outputs.append(sequence.outputs.get_nowait())
            if tokens := [output for output in outputs if isinstance(output, Token)]:
                yield tokens
            if isinstance(outputs[-1], Exception):
                raise outputs[-1]

    async def run(self, give_way: Callable[[float], Awaitable[None]] | None = None) -> None:
        """`give_way` may pause after a step, and is told how long that spent on answers."""
        while True:
            while self._leaving:
                self.scheduler.remove(self._leaving.pop())
            plan = self.scheduler.schedule()
            if plan.chunks or plan.sequences:
                before = self.answer_seconds
                await self._step(plan)
                if give_way and self.answer_seconds > before:
                    await give_way(self.answer_seconds - before)
            else:
                self._work.clear()
                await self._work.wait()

    async def _step(self, plan: Plan) -> None:
        try:
            chosen = await asyncio.wrap_future(self._thread.submit(self._compute, plan))
        except Exception as error:
            logger.exception("a step failed")
            # After some errors a GPU fails every call. Raising then ends the worker.
            await asyncio.wrap_future(self._thread.submit(self._kv.synchronize))
            # In company it may be a neighbour's fault, so it is worth another try.
            kind = Unavailable if len(plan.sequences) > 1 else TriptychError
            for sequence in plan.sequences:
                sequence.fail(kind(f"the model's step failed: {error}"))
                self.scheduler.remove(sequence)
            return
        self.steps += bool(plan.chunks)
        self.preemptions += len(plan.swap_out)
        for chunk in plan.chunks:
            self.tokens_computed += chunk.end - chunk.start
            # One that has left gave up its embeddings, which may have changed under the step.
            if chunk.sequence not in self._leaving:
                self.scheduler.advance(chunk)
        for sequence, choice in chosen.items():
            if isinstance(choice, TriptychError):
                sequence.fail(choice)
                continue
            token = sequence.transcript.append(*choice)
            sequence.outputs.put_nowait(token)
            if token.finish or sequence.prefill_only:
                sequence.state = State.ENDED
            if token.finish:  # at once, however slowly its tokens are read
                self.scheduler.remove(sequence)

    @torch.inference_mode()
    def _compute(self, plan: Plan) -> dict[Sequence, Choice | TriptychError]:
        blocks = self._kv.rows
        for sequence, block_table in plan.swap_out:
            sequence.swapped = blocks[block_table].cpu()
        for sequence in plan.swap_in:
            if (saved := sequence.swapped) is not None:
                blocks[sequence.block_table[: len(saved)]] = saved.to(blocks.device)
                sequence.swapped = None
        chosen = {}
        if plan.chunks:
            started = time.perf_counter()
            logits = self._runner(pack(plan.chunks, self._block_size, blocks.device))
            sampling = [chunk.sequence for chunk in plan.chunks if chunk.samples]
            choices = sample(logits, [sequence.transcript for sequence in sampling])
            chosen = dict(zip(sampling, choices, strict=True))
            self._count_time(plan.chunks, time.perf_counter() - started)
        self._kv.synchronize()
        return chosen

    def _count_time(self, chunks: list[Chunk], seconds: float) -> None:
        answering = sum(chunk.sequence.is_answering for chunk in chunks)
        share = answering / sum(chunk.end - chunk.start for chunk in chunks)
        self.answer_seconds += seconds * share
        self.prompt_seconds += seconds * (1 - share)
