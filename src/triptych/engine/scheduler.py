"""Decides which sequences get blocks, and which tokens run next."""

from collections import deque
from dataclasses import dataclass

from triptych.engine.prefix_cache import find_prefix
from triptych.engine.sequence import Sequence, SequenceState
from triptych.errors import Unavailable
from triptych.memory.allocator import Allocator
from triptych.runner.plan import Chunk, Plan, SwapIn, SwapOut


@dataclass(frozen=True)
class BatchLimits:
    """The most sequences and tokens that the scheduler may run at once."""

    sequences: int
    tokens: int  # in one step
    prompt_tokens_beside_answers: int  # in a step that answers are waiting for


class Scheduler:
    """The planner of each step, which gives out KV blocks first come, first served.

    It plans a step while the one before still runs, as if no sequence will stop early. Blocks are
    cached or freed only once the steps that touch them have finished.

    When blocks run out, the newest running sequence is preempted. It is swapped to host memory, not
    recomputed: decode has no embeddings to recompute it from.
    """

    def __init__(self, blocks: Allocator, block_size: int, limits: BatchLimits) -> None:
        self._blocks = blocks
        self._block_size = block_size
        self._limits = limits
        self.waiting: deque[Sequence] = deque()
        self._handed_over: deque[Sequence] = deque()
        self.admitted: dict[Sequence, None] = {}  # oldest first
        self.in_flight: deque[Plan[Sequence]] = deque()  # oldest first
        self._removed: list[tuple[Plan[Sequence], Sequence]] = []  # each with the plan it waits for

    def add(self, sequence: Sequence) -> None:
        if sequence.block_table:
            # It brings its blocks and skips the queue, whose head may be waiting for just those.
            self._handed_over.append(sequence)
        else:
            self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence, and free its KV blocks when no step uses them. Twice is harmless."""
        self.admitted.pop(sequence, None)
        for queue in (self.waiting, self._handed_over):
            if sequence in queue:
                queue.remove(sequence)
        if self.in_flight:
            self._removed.append((self.in_flight[-1], sequence))
        else:
            self._free_blocks(sequence)

    def schedule(self) -> Plan[Sequence]:
        """Plan the next step. Unless the plan is empty, it is in flight until `finish`."""
        plan = Plan[Sequence]()
        # Preemption overlaps no other step. One before it may still free blocks or spoil them, and
        # a newcomer's transfer could overwrite a preempted sequence's blocks before they are saved.
        if self.in_flight and self.in_flight[-1].swap_out:
            return plan
        self._admit_handed_over()
        if not self._grow_block_tables(plan):
            return plan
        if not plan.swap_out:
            self._admit_waiting(plan)
        self._choose_chunks(plan)
        for chunk in plan.chunks:
            chunk.sequence.computed = chunk.end
            chunk.sequence.length += chunk.samples
        if not plan.is_empty:
            self.in_flight.append(plan)
        return plan

    def finish(self) -> None:
        """Note that the oldest step has run, and cache the blocks that it has filled.

        First remove each sequence whose KV it may have spoilt.
        """
        plan = self.in_flight.popleft()
        for chunk in plan.chunks:
            sequence = chunk.sequence
            has_filled_block = chunk.end // self._block_size > sequence.cached_blocks
            if has_filled_block and sequence in self.admitted:
                self._cache_blocks(sequence, chunk.end)
        for last_plan, sequence in self._removed:
            if last_plan is plan:
                self._free_blocks(sequence)
        self._removed = [each for each in self._removed if each[0] is not plan]

    def _cache_blocks(self, sequence: Sequence, end: int) -> None:
        token_ids = sequence.transcript.token_ids
        for key in sequence.keys.of(token_ids, end, sequence.cached_blocks):
            self._blocks.remember(key, [sequence.block_table[sequence.cached_blocks]])
            sequence.cached_blocks += 1

    def _free_blocks(self, sequence: Sequence) -> None:
        self._blocks.release(sequence.block_table)
        sequence.block_table = []

    def _admit_handed_over(self) -> None:
        while self._handed_over and len(self.admitted) < self._limits.sequences:
            sequence = self._handed_over.popleft()
            self.admitted[sequence] = None
            sequence.state = SequenceState.LOADING
            sequence.admitted.set()

    def _choose_chunks(self, plan: Plan[Sequence]) -> None:
        """Take a token of each answer, then only as much of the prompts as will not stall them."""
        answering: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in self._running():
            if sequence.is_answering:
                answering.append(sequence)
            else:
                prefilling.append(sequence)
        budget = self._limits.tokens
        plan.chunks = [Chunk(each, each.computed, each.length) for each in answering[:budget]]
        plan.answers = len(plan.chunks)
        if plan.answers:
            budget = min(budget - plan.answers, self._limits.prompt_tokens_beside_answers)
        for sequence in prefilling:
            ready = min(sequence.length, sequence.loaded) - sequence.computed
            # While embeddings are on their way, a few tokens are not worth a step of their own.
            if sequence.loaded < sequence.length and ready < self._block_size:
                continue
            if count := min(ready, budget):
                end = sequence.computed + count
                plan.chunks.append(Chunk(sequence, sequence.computed, end, end == sequence.length))
                budget -= count

    def _grow_block_tables(self, plan: Plan[Sequence]) -> bool:
        """Give each running sequence the blocks for its next token, preempting newest first.

        Returns False if that must wait for the step in flight.
        """
        running = deque(self._running())
        while running:
            missing = self._missing_blocks(running[0])
            if not missing:
                running.popleft()
            elif missing <= self._blocks.free:
                running.popleft().block_table += self._blocks.allocate(missing)
            elif self.in_flight:
                return False
            else:
                self._preempt(running.pop(), plan)
        return True

    def _preempt(self, sequence: Sequence, plan: Plan[Sequence]) -> None:
        keys = list(sequence.keys.of(sequence.transcript.token_ids, sequence.computed))
        plan.swap_out.append(SwapOut(sequence, sequence.block_table, keys))
        self.remove(sequence)
        sequence.state = SequenceState.WAITING
        self.waiting.appendleft(sequence)

    def _admit_waiting(self, plan: Plan[Sequence]) -> None:
        """Admit sequences from the head of the queue, until one has to wait for its blocks."""
        while self.waiting and len(self.admitted) < self._limits.sequences:
            sequence = self.waiting[0]
            prefix = self._cached_prefix(sequence)
            missing = self._missing_blocks(sequence) - len(prefix)
            if missing + self._blocks.count_idle(prefix) <= self._blocks.free:
                self._admit_head(prefix, missing, plan)
                continue
            try:
                self._blocks.check_within_reach(missing + len(prefix))
            except Unavailable as error:
                self.waiting.popleft().fail(error)
            else:
                return

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        prefix = find_prefix(self._blocks, sequence.keys, sequence.transcript.token_ids)
        if sequence.swapped is None:
            return prefix
        # It carries on from where it was preempted, and must not write into a shared block.
        return prefix[: sequence.computed // self._block_size]

    def _admit_head(self, prefix: list[int], missing: int, plan: Plan[Sequence]) -> None:
        """Give the first waiting sequence its cached `prefix` and `missing` new blocks."""
        sequence = self.waiting[0]
        self._blocks.retain(prefix)
        sequence.block_table = prefix + self._blocks.allocate(missing)
        self.waiting.popleft()
        self.admitted[sequence] = None
        sequence.cached_blocks = len(prefix)
        if sequence.swapped is None:
            sequence.state = SequenceState.LOADING
            sequence.computed = len(prefix) * self._block_size
            sequence.admitted.set()
        else:
            sequence.state = SequenceState.RUNNING
            plan.swap_in.append(SwapIn(sequence, len(prefix)))

    def _running(self) -> list[Sequence]:
        """Those with tokens left to plan."""
        running = SequenceState.RUNNING
        return [
            each
            for each in self.admitted
            if each.state is running and each.length < each.final_length
        ]

    def _missing_blocks(self, sequence: Sequence) -> int:
        needed = (sequence.length + self._block_size - 1) // self._block_size
        return needed - len(sequence.block_table)
