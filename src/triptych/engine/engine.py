"""The step loop.

The event loop owns the scheduler and the allocator. One thread does the arithmetic, and always has
the next plan waiting, so that it does not idle while the loop delivers tokens and plans.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from triptych.engine.drafts.costs import DraftCosts
from triptych.engine.scheduler import BatchLimits, Scheduler
from triptych.engine.sequence import ALL_TOKENS, Sequence, SequenceState
from triptych.errors import TriptychError, Unavailable
from triptych.memory.allocator import Allocator
from triptych.memory.layout import CacheLayout
from triptych.runner.plan import Plan, StepExecutor, StepResult
from triptych.runner.sampling.transcript import Token
from triptych.telemetry.tracing import span

STEPS_IN_FLIGHT = 2  # one that runs, and one that waits behind it


class Engine:
    """The continuous-batching loop: it schedules a step, has it run, and delivers the tokens."""

    def __init__(
        self,
        executor: StepExecutor,
        blocks: Allocator,
        layout: CacheLayout,
        limits: BatchLimits,
        draft_costs: DraftCosts | None = None,
    ) -> None:
        self.scheduler = Scheduler(blocks, layout, limits, draft_costs)
        self.steps = 0
        self.preemptions = 0
        self.prompt_tokens = self.answer_tokens = 0
        self.drafted_tokens = self.accepted_tokens = 0
        self.prompt_seconds = self.answer_seconds = 0.0
        self._executor = executor
        self._leaving: set[Sequence] = set()
        self._has_work = asyncio.Event()
        blocks.on_free = self._has_work.set

    @property
    def tokens_computed(self) -> int:
        return self.prompt_tokens + self.answer_tokens

    @asynccontextmanager
    async def admit(self, sequence: Sequence) -> AsyncIterator[None]:
        """Wait until the sequence has its KV blocks, and keep them for the `async with`.

        On exit they are freed, once the steps in flight have ended.
        """
        self.scheduler.add(sequence)
        self.scheduler.admit_at_once(sequence)
        self._has_work.set()
        sequence.work.is_in_batch = partial(self._is_in_batch, sequence)
        try:
            with span("queue"):
                await sequence.admitted.wait()
            if sequence.state is SequenceState.ENDED:
                output = sequence.outputs.get_nowait()
                if isinstance(output, Exception):
                    raise output
            yield
        finally:
            sequence.work.is_in_batch = bool  # or the two would keep each other in memory
            sequence.has_ended = True
            self._leaving.add(sequence)
            self._has_work.set()

    def start(self, sequence: Sequence, loaded: int = ALL_TOKENS) -> None:
        """Let an admitted sequence run its first `loaded` tokens, whose inputs are in place."""
        sequence.loaded = loaded
        if sequence.state is SequenceState.LOADING:
            sequence.state = SequenceState.RUNNING
        self._has_work.set()

    async def generate(self, sequence: Sequence) -> AsyncIterator[list[Token]]:
        """Start a sequence whose inputs are all in place, and yield its tokens.

        Each list holds all the tokens that were made since the one before.
        """
        self.start(sequence)
        while sequence.state is not SequenceState.ENDED or not sequence.outputs.empty():
            outputs = [await sequence.outputs.get()]
            while not sequence.outputs.empty():
                outputs.append(sequence.outputs.get_nowait())
            if tokens := [output for output in outputs if isinstance(output, Token)]:
                yield tokens
            if isinstance(outputs[-1], Exception):
                raise outputs[-1]

    async def run(self, pause_after_step: Callable[[float], Awaitable[None]] | None = None) -> None:
        """Run steps for ever, and sleep while there is nothing to run.

        `pause_after_step` is called after each step that made answer tokens, with the seconds that
        the step spent on them. It may pause the loop.
        """
        while True:
            self._remove_leavers()
            plan = self.scheduler.schedule()
            if not plan.is_empty:
                self._executor.start(plan)
                if len(self.scheduler.in_flight) < STEPS_IN_FLIGHT:
                    continue
            if not self.scheduler.in_flight:
                self._has_work.clear()
                await self._has_work.wait()
                continue
            before = self.answer_seconds
            self._finish_step(await self._executor.finish())
            if pause_after_step and self.answer_seconds > before:
                await pause_after_step(self.answer_seconds - before)

    def _is_in_batch(self, sequence: Sequence) -> bool:
        if sequence.is_answering:  # which every step takes
            return sequence.state is SequenceState.RUNNING
        plans = list(self.scheduler.in_flight)
        return any(
            each.sequence is sequence for plan in plans for each in plan.chunks[plan.answers :]
        )

    def _remove_leavers(self) -> None:
        while self._leaving:
            self.scheduler.remove(self._leaving.pop())

    def _finish_step(self, result: StepResult[Sequence]) -> None:
        plan = self.scheduler.in_flight[0]
        # A leaver gave up its embeddings, which may have changed under the step, so its blocks must
        # not be cached.
        self._remove_leavers()
        if result.failed:
            self._fail_sequences(plan, result.failed)
        for sequence in result.interrupted:
            result.sampled.pop(sequence, None)  # another worker draws them again
            sequence.fail(Unavailable("a step failed part-way, and spoilt this answer's state"))
            self.scheduler.remove(sequence)
        self._count_work(plan, result)
        self.scheduler.finish()
        self._deliver_tokens(result)

    def _fail_sequences(self, plan: Plan[Sequence], reasons: dict[Sequence, str]) -> None:
        # When a whole batch fails one by one, the fault is probably this worker's, and another
        # worker is worth a try.
        survivors = (plan.sequences & self.scheduler.admitted.keys()) - reasons.keys()
        error_type = Unavailable if len(reasons) > 1 and not survivors else TriptychError
        for sequence, reason in reasons.items():
            sequence.fail(error_type(f"the model's step failed: {reason}"))
            self.scheduler.remove(sequence)

    def _deliver_tokens(self, result: StepResult[Sequence]) -> None:
        outputs = ((sequence, each) for sequence, own in result.sampled.items() for each in own)
        for sequence, token in outputs:
            if isinstance(token, TriptychError):
                sequence.fail(token)
                self.scheduler.remove(sequence)
            elif sequence.divert and not token.finish:
                sequence.divert(token.id)
            else:
                sequence.outputs.put_nowait(token)
                if token.finish or sequence.prefill_only:
                    sequence.state = SequenceState.ENDED
                if token.finish:  # its blocks are freed, however slowly its tokens are read
                    self.scheduler.remove(sequence)

    def _count_work(self, plan: Plan[Sequence], result: StepResult[Sequence]) -> None:
        """Divide a step's time between answers and prompts, in proportion to their tokens."""
        self.preemptions += len(plan.swap_out)
        for chunk in plan.chunks:
            chunk.sequence.work.add(result.seconds)
        answers = [each for each in plan.chunks[: plan.answers] if each.sequence in result.sampled]
        answer_tokens = len(answers)
        if plan.has_drafts:
            answer_tokens = sum(len(result.sampled[each.sequence]) for each in answers)
            self.drafted_tokens += sum(len(each.draft) for each in answers)
            self.accepted_tokens += answer_tokens - len(answers)
        tokens = answer_tokens + sum(
            chunk.end - chunk.start
            for chunk in plan.chunks[plan.answers :]
            if chunk.sequence not in result.failed
        )
        if tokens:
            self.steps += 1
            self.answer_tokens += answer_tokens
            self.prompt_tokens += tokens - answer_tokens
            self.answer_seconds += result.seconds * answer_tokens / tokens
            self.prompt_seconds += result.seconds * (tokens - answer_tokens) / tokens
