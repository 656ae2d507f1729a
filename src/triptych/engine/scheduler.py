"""Decides which sequences get blocks, and which tokens run next."""

from collections import deque
from dataclasses import dataclass, field

from triptych.engine.sequence import Sequence, State
from triptych.errors import Unavailable
from triptych.memory.allocator import Allocator


@dataclass(frozen=True)
class Chunk:
    """Tokens `start` to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence)


@dataclass
class Plan:
    """One step's work, to be done in this order."""

    swap_out: list[tuple[Sequence, list[int]]] = field(default_factory=list)
    swap_in: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def sequences(self) -> set[Sequence]:
        preempted = (sequence for sequence, _ in self.swap_out)
        return {*preempted, *self.swap_in, *(chunk.sequence for chunk in self.chunks)}


class Scheduler:
    """First come, first served. When blocks run out the newest running sequence gives way.

    It is swapped to host memory, not recomputed: decode has no embeddings to recompute it from.
    """

    def __init__(
        self, blocks: Allocator, block_size: int, max_batch_size: int, max_batch_tokens: int
    ) -> None:
        self._blocks = blocks
        self._block_size = block_size
        self._max_batch_size = max_batch_size
        self._max_batch_tokens = max_batch_tokens
        self.waiting: deque[Sequence] = deque()
        self.admitted: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Removing one twice is harmless."""
        for line in (self.admitted, self.waiting):
            if sequence in line:
                line.remove(sequence)
        self._blocks.release(sequence.block_table)
        sequence.block_table = []

    def schedule(self) -> Plan:
        plan = Plan()
        self._grow(plan)
        # A newcomer's transfer could overwrite a preempted sequence's blocks before they are saved.
        if not plan.swap_out:
            self._admit(plan)
        budget = self._max_batch_tokens
        for sequence in self._running():
            if count := min(len(sequence) - sequence.computed, budget):
                plan.chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
                budget -= count
        return plan

    def _grow(self, plan: Plan) -> None:
        running = deque(self._running())
        while running:
            if (missing := self._missing_blocks(running[0])) <= self._blocks.free:
                running.popleft().block_table += self._blocks.allocate(missing)
            else:
                self._preempt(running.pop(), plan)

    def _preempt(self, sequence: Sequence, plan: Plan) -> None:
        plan.swap_out.append((sequence, sequence.block_table))
        self.remove(sequence)
        sequence.state = State.WAITING
        self.waiting.appendleft(sequence)

    def _admit(self, plan: Plan) -> None:
        while self.waiting and len(self.admitted) < self._max_batch_size:
            if (missing := self._missing_blocks(self.waiting[0])) > self._blocks.free:
                if self._is_within_reach(missing):
                    return
                continue
            sequence = self.waiting.popleft()
            sequence.block_table = self._blocks.allocate(missing)
            self.admitted.append(sequence)
            if sequence.swapped is None:
                sequence.state = State.LOADING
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
