"""The step loop.

The event loop owns the scheduler, the allocator and every sequence. One thread does the
arithmetic of one plan at a time, and while it does, nothing that the plan names is changed or
freed.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from triptych.engine.scheduler import BatchLimits, Scheduler
from triptych.engine.sequence import EVERYTHING, Sequence, State
from triptych.errors import TriptychError, Unavailable
from triptych.memory.allocator import Allocator
from triptych.runner.plan import Chunk, Plan, StepExecutor
from triptych.runner.sampling.transcript import Token
from triptych.telemetry.tracing import span

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self, executor: StepExecutor, blocks: Allocator, block_size: int, limits: BatchLimits
    ) -> None:
        self.scheduler = Scheduler(blocks, block_size, limits)
        self.steps = 0
        self.preemptions = 0
        self.tokens_computed = 0
        self.prompt_seconds = self.answer_seconds = 0.0
        self._executor = executor
        self._leaving: set[Sequence] = set()
        self._work = asyncio.Event()
        blocks.on_free = self._work.set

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
            if not plan.is_empty:
                before = self.answer_seconds
                await self._step(plan)
                if give_way and self.answer_seconds > before:
                    await give_way(self.answer_seconds - before)
            else:
                self._work.clear()
                await self._work.wait()

    async def _step(self, plan: Plan[Sequence]) -> None:
        try:
            result = await self._executor.execute(plan)
        except Exception as error:
            logger.exception("a step failed")
            # After some errors a GPU fails every call. Raising then ends the worker.
            await self._executor.check_device()
            # In company it may be a neighbour's fault, so it is worth another try.
            kind = Unavailable if len(plan.sequences) > 1 else TriptychError
            for sequence in plan.sequences:
                sequence.fail(kind(f"the model's step failed: {error}"))
                self.scheduler.remove(sequence)
            return
        if plan.chunks:
            self.steps += 1
            self._count_time(plan.chunks, result.seconds)
        self.preemptions += len(plan.swap_out)
        for chunk in plan.chunks:
            self.tokens_computed += chunk.end - chunk.start
            # One that has left gave up its embeddings, which may have changed under the step.
            if chunk.sequence not in self._leaving:
                self.scheduler.advance(chunk)
        for sequence, choice in result.sampled.items():
            if isinstance(choice, TriptychError):
                sequence.fail(choice)
                continue
            token = sequence.transcript.append(*choice)
            sequence.outputs.put_nowait(token)
            if token.finish or sequence.prefill_only:
                sequence.state = State.ENDED
            if token.finish:  # at once, however slowly its tokens are read
                self.scheduler.remove(sequence)

    def _count_time(self, chunks: list[Chunk[Sequence]], seconds: float) -> None:
        answering = sum(chunk.sequence.is_answering for chunk in chunks)
        share = answering / sum(chunk.end - chunk.start for chunk in chunks)
        self.answer_seconds += seconds * share
        self.prompt_seconds += seconds * (1 - share)
