"""Decides which sequences get blocks, and which tokens run next."""

from collections import deque
from dataclasses import dataclass

from triptych.engine.prefix_cache import find_prefix
from triptych.engine.sequence import Sequence, State
from triptych.errors import Unavailable
from triptych.memory.allocator import Allocator
from triptych.runner.plan import Chunk, Plan


@dataclass(frozen=True)
class BatchLimits:
    sequences: int
    tokens: int  # in one step
    prompt_tokens_beside_answers: int  # in a step that answers are waiting for


class Scheduler:
    """First come, first served. When blocks run out the newest running sequence gives way.

    It is swapped to host memory, not recomputed: decode has no embeddings to recompute it from.
    """

    def __init__(self, blocks: Allocator, block_size: int, limits: BatchLimits) -> None:
        self._blocks = blocks
        self._block_size = block_size
        self._limits = limits
        self.waiting: deque[Sequence] = deque()
        self._handed_over: deque[Sequence] = deque()
        self.admitted: dict[Sequence, None] = {}  # oldest first

    def add(self, sequence: Sequence) -> None:
        # One that brings its blocks skips the line, whose head may be waiting for just those.
        (self._handed_over if sequence.block_table else self.waiting).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Removing one twice is harmless."""
        self.admitted.pop(sequence, None)
        for line in (self.waiting, self._handed_over):
            if sequence in line:
                line.remove(sequence)
        self._blocks.release(sequence.block_table)
        sequence.block_table = []

    def schedule(self) -> Plan[Sequence]:
        plan = Plan[Sequence]()
        while self._handed_over and len(self.admitted) < self._limits.sequences:
            self.admitted[sequence := self._handed_over.popleft()] = None
            sequence.state = State.LOADING
            sequence.admitted.set()
        self._grow(plan)
        # A newcomer's transfer could overwrite a preempted sequence's blocks before they are saved.
        if not plan.swap_out:
            self._admit(plan)
        plan.chunks = self._chunks()
        return plan

    def advance(self, chunk: Chunk[Sequence]) -> None:
        """Note that a chunk has run, and cache the blocks that it has filled."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        if chunk.end // self._block_size == sequence.published:
            return
        for key in sequence.keys.of(sequence.transcript.token_ids, chunk.end, sequence.published):
            self._blocks.remember(key, [sequence.block_table[sequence.published]])
            sequence.published += 1

    def _chunks(self) -> list[Chunk[Sequence]]:
        budget = self._limits.tokens
        # Answers first, and then only as much of the prompts as will not stall them.
        answering: list[Sequence] = []
        reading: list[Sequence] = []
        for sequence in self._running():
            (answering if sequence.is_answering else reading).append(sequence)
        chunks = [Chunk(each, each.computed, each.computed + 1) for each in answering[:budget]]
        if chunks:
            budget = min(budget - len(chunks), self._limits.prompt_tokens_beside_answers)
        for sequence in reading:
            ready = min(len(sequence), sequence.loaded) - sequence.computed
            # While embeddings are on their way, a few tokens are not worth a step of their own.
            is_scrap = sequence.loaded < len(sequence) and ready < self._block_size
            if not is_scrap and (count := min(ready, budget)):
                chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
                budget -= count
        return chunks

    def _grow(self, plan: Plan[Sequence]) -> None:
        running = deque(self._running())
        while running:
            if not (missing := self._missing_blocks(running[0])):
                running.popleft()
            elif missing <= self._blocks.free:
                running.popleft().block_table += self._blocks.allocate(missing)
            else:
                self._preempt(running.pop(), plan)

    def _preempt(self, sequence: Sequence, plan: Plan[Sequence]) -> None:
        plan.swap_out.append((sequence, sequence.block_table))
        self.remove(sequence)
        sequence.state, sequence.published = State.WAITING, 0
        self.waiting.appendleft(sequence)

    def _admit(self, plan: Plan[Sequence]) -> None:
        while self.waiting and len(self.admitted) < self._limits.sequences:
            sequence, blocks = self.waiting[0], self._blocks
            is_new, token_ids = sequence.swapped is None, sequence.transcript.token_ids
            cached = find_prefix(blocks, sequence.keys, token_ids) if is_new else []
            missing = self._missing_blocks(sequence) - len(cached)
            if missing + blocks.count_idle(cached) > blocks.free:
                if self._is_within_reach(missing + len(cached)):
                    return
                continue
            blocks.retain(cached)
            sequence.block_table = cached + blocks.allocate(missing)
            self.admitted[self.waiting.popleft()] = None
            if is_new:
                sequence.state, sequence.published = State.LOADING, len(cached)
                sequence.computed = len(cached) * self._block_size
                sequence.admitted.set()
            else:
                sequence.state = State.RUNNING
                plan.swap_in.append(sequence)

    def _is_within_reach(self, blocks: int) -> bool:
        try:
            self._blocks.check_within_reach(blocks)
        except Unavailable as error:
            self.waiting.popleft().fail(error)
            return False
        return True

    def _running(self) -> list[Sequence]:
        return [sequence for sequence in self.admitted if sequence.state is State.RUNNING]

    def _missing_blocks(self, sequence: Sequence) -> int:
        return -(-len(sequence) // self._block_size) - len(sequence.block_table)
