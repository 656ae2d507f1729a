"""Carries out the engine's plans on the device's thread.

A GPU is kept busy like this. The thread queues a step's forward pass, which takes its newest tokens
straight from the step before. Only then does it wait for that earlier step's results. With those it
works out penalties and formats while the forward pass runs, and queues the sampling. A step with
drafts overlaps no other, and is read at once.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from triptych.errors import TriptychError
from triptych.memory.layout import CacheLayout
from triptych.memory.pool import Pool
from triptych.runner.batch import DrawnTokens, pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.interface import Runner
from triptych.runner.plan import Chunk, Plan, SequenceData, StepResult
from triptych.runner.sampling.sampler import SamplesInTransit, draw
from triptych.runner.sampling.token_counts import TokenCounts
from triptych.runner.sampling.transcript import SampledToken, Transcript
from triptych.runner.swapping import SwapSpace
from triptych.runner.tensors import indices_on
from triptych.runner.verification import DraftLogits, add_sample

logger = logging.getLogger(__name__)

# Chunks that have drafts, each with its sequence's recurrent state from before it ran.
SavedStates = list[tuple[Chunk[SequenceData], torch.Tensor]]


@dataclass(eq=False)
class Step:
    """One plan, from when it is started until the engine has its result."""

    plan: Plan[SequenceData]
    result: StepResult[SequenceData] = field(default_factory=StepResult)
    started_at: float = 0.0
    is_launched: bool = False  # all of its work is queued on the device
    done: Future[None] = field(default_factory=Future)


@dataclass(frozen=True)
class UnreadPass:
    """A forward pass and its sampling, which the device may still be running."""

    step: Step
    drawn: DrawnTokens
    samples: SamplesInTransit


class DeviceExecutor:
    """A `StepExecutor` that swaps blocks, runs the model and samples, off the event loop.

    An error is traced to the sequence that causes it, so that the rest of its batch goes on.
    """

    def __init__(self, runner: Runner, kv: Pool, thread: Executor, layout: CacheLayout) -> None:
        # A CPU has done the work when the call returns, so it gains nothing by reading late.
        self.reads_late = kv.rows.is_cuda
        self._runner = runner
        self._kv = kv
        self._thread = thread
        self._steps: deque[Step] = deque()  # the event loop's; the rest is the thread's
        self._tables = BlockTables(layout, kv.rows.device)
        self._counts = TokenCounts()
        self._swap_space = SwapSpace(kv)
        self._unread: UnreadPass | None = None
        self._last_done_at = 0.0

    def start(self, plan: Plan[Any]) -> None:
        step = Step(plan)
        step.done.set_running_or_notify_cancel()  # so that a cancelled wait leaves it alone
        self._steps.append(step)
        self._thread.submit(self._guarded, self._launch, step)

    async def finish(self) -> StepResult[Any]:
        step = self._steps.popleft()
        if not self._steps:  # or the next step reads this one
            self._thread.submit(self._guarded, lambda _: self._read(), step)
        await asyncio.wrap_future(step.done)
        return step.result

    @torch.inference_mode()
    def _guarded(self, work: Callable[[Step], None], step: Step) -> None:
        """An error that comes this far has broken the device, and ends every step."""
        try:
            work(step)
        except Exception as error:
            for each in {step, self._unread.step if self._unread else step}:
                if not each.done.done():
                    each.done.set_exception(error)

    def _launch(self, step: Step) -> None:
        self._swap(step)
        step.started_at = time.perf_counter()
        self._run_or_split(step.plan.chunks, step)
        if not (self.reads_late and self._unread and self._unread.step is step):
            self._read()
        step.is_launched = True
        if not self._unread:
            self._complete(step)

    def _swap(self, step: Step) -> None:
        for swap_out in step.plan.swap_out:
            self._tables.forget()
            with self._failing_alone(swap_out.sequence, step):
                self._swap_space.swap_out(swap_out)
        for swap_in in step.plan.swap_in:
            with self._failing_alone(swap_in.sequence, step):
                self._swap_space.swap_in(swap_in)

    def _run_or_split(self, chunks: list[Chunk[SequenceData]], step: Step) -> None:
        """Run the chunks together or, if that raises, in halves, until the cause is alone.

        A chunk that runs twice fills the same slots again, and draws the same token.
        """
        chunks = [chunk for chunk in chunks if not chunk.sequence.has_ended]
        if len(chunks) <= 1:
            for chunk in chunks:
                with self._failing_alone(chunk.sequence, step):
                    self._run(chunks, step)
            return
        try:
            self._run(chunks, step)
            return
        except Exception as error:
            logger.warning("a step of %d sequences is split after %s", len(chunks), repr(error))
        # Outside the handler, whose traceback would hold the memory that the halves need.
        self._check_device()
        self._interrupt([chunk.sequence for chunk in chunks if not chunk.can_run_twice], step)
        middle = len(chunks) // 2
        self._run_or_split(chunks[:middle], step)
        self._run_or_split(chunks[middle:], step)

    def _interrupt(self, sequences: list[SequenceData], step: Step) -> None:
        for sequence in sequences:
            self._read()  # its token from the step before still counts, and may have ended it
            if not sequence.has_ended:
                step.result.interrupted.append(sequence)
                sequence.has_ended = True

    def _run(self, chunks: list[Chunk[SequenceData]], step: Step) -> None:
        batch = pack(chunks, self._tables, self._unread.drawn if self._unread else None)
        with_states = chunks if self._tables.layout.state_rows else []
        for chunk in with_states:
            if chunk.restore_from:
                self._copy_rows(chunk.restore_from, chunk.sequence.state_rows)
        states = self._saved_states([chunk for chunk in with_states if chunk.draft])
        logits = _without_readers_rows(self._runner(batch), chunks)
        # Before the sampling, whose event tells the engine that the step is done with these rows.
        for chunk in with_states:
            if chunk.save_to:
                self._copy_rows(chunk.sequence.state_rows, chunk.save_to)
        self._read()
        drafts = DraftLogits(logits, chunks) if batch.drafting else None
        logits = drafts.before_drafts() if drafts else logits
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        samples = draw(logits, [sequence.transcript for sequence in sequences], self._counts)
        index_of = {sequence: index for index, sequence in enumerate(sequences)}
        drawn = DrawnTokens(samples.token_ids, index_of)
        self._unread = UnreadPass(step, drawn, SamplesInTransit(samples))
        if drafts:
            self._read()
            self._verify(drafts, states, step)

    def _verify(self, drafts: DraftLogits, states: SavedStates, step: Step) -> None:
        """An error must not pass on from here, or chunks that have given tokens would run again."""
        try:
            drafts.accept(step.result, self._sample)
        except Exception as error:  # the next step meets it again, and finds whose it is
            logger.warning("drafts are cut short after %s", repr(error))
            self._check_device()
        try:
            self._rewind_states(states, step)
        except Exception:
            logger.exception("a state could not be rewound")
            self._check_device()
            self._interrupt([chunk.sequence for chunk, _ in states], step)

    def _sample(
        self, logits: torch.Tensor, transcripts: list[Transcript]
    ) -> list[SampledToken | TriptychError]:
        return SamplesInTransit(draw(logits, transcripts, self._counts)).wait()

    def _saved_states(self, chunks: list[Chunk[SequenceData]]) -> SavedStates:
        rows = self._kv.rows
        return [(each, rows[indices_on(rows.device, each.sequence.state_rows)]) for each in chunks]

    def _rewind_states(self, states: SavedStates, step: Step) -> None:
        """A recurrent state cannot drop tokens, so it goes back, and reads the accepted again."""
        rows, accepted = self._kv.rows, []
        for chunk, state in states:
            sequence = chunk.sequence
            if not sequence.has_ended and (end := len(sequence) - 1) < chunk.end:
                rows.index_copy_(0, indices_on(rows.device, sequence.state_rows), state)
                accepted.append(Chunk(sequence, chunk.start, end, samples=False))
        if accepted:
            self._runner(pack(accepted, self._tables))
            self._kv.synchronize()

    def _copy_rows(self, source: Sequence[int], destination: Sequence[int]) -> None:
        rows = self._kv.rows
        from_rows, to_rows = indices_on(rows.device, [source, destination]).unbind()
        rows.index_copy_(0, to_rows, rows.index_select(0, from_rows))

    def _read(self) -> None:
        """Wait for the last pass, and add its tokens to their transcripts."""
        if not (unread := self._unread):
            return
        samples = unread.samples.wait()
        self._unread = None
        for sequence, sample in zip(unread.drawn.index_of, samples, strict=True):
            add_sample(sequence, sample, unread.step.result)
        if unread.step.is_launched:
            self._complete(unread.step)

    def _complete(self, step: Step) -> None:
        now = time.perf_counter()
        step.result.seconds = now - max(step.started_at, self._last_done_at)
        self._last_done_at = now
        step.done.set_result(None)

    @contextmanager
    def _failing_alone(self, sequence: SequenceData, step: Step) -> Iterator[None]:
        """Record an error in the block as this sequence's, unless it has broken the device."""
        try:
            yield
        except Exception as error:
            logger.exception("a step failed")
            self._check_device()
            self._read()  # its token from the step before still counts, and may have ended it
            if not sequence.has_ended:
                step.result.failed[sequence] = str(error) or repr(error)
                sequence.has_ended = True

    def _check_device(self) -> None:
        """After some errors a GPU fails every call. This then raises, which ends the worker."""
        self._kv.synchronize()


def _without_readers_rows(logits: torch.Tensor, chunks: list[Chunk[SequenceData]]) -> torch.Tensor:
    """Hands the last rows to the readers that they are for."""
    for chunk in reversed(chunks):
        if chunk.sequence.reader and (count := chunk.read_tokens):
            chunk.sequence.reader.take(logits[-count:], chunk.start)
            logits = logits[:-count]
    return logits
