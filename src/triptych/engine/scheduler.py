"""Decides which sequences get blocks, and which tokens run next."""

from collections import deque
from dataclasses import dataclass

from triptych.engine.drafts.costs import DraftCosts
from triptych.engine.drafts.drafter import Draft
from triptych.engine.kv_cache import KvCacheManager
from triptych.engine.sequence import Sequence, SequenceState
from triptych.errors import Unavailable
from triptych.memory.allocator import Allocator
from triptych.memory.layout import CacheLayout
from triptych.runner.plan import Chunk, Plan, SwapIn, SwapOut
from triptych.settings import DEFAULT_MAX_LORAS

# A worker has kept memory for the logits of a full batch, and a step of prompts may give as many.
LEAST_SCORED_TOKENS = 64


@dataclass(frozen=True)
class BatchLimits:
    """The most sequences and tokens that the scheduler may run at once."""

    sequences: int
    tokens: int  # in one step
    prompt_tokens_beside_answers: int  # in a step that answers are waiting for
    adapters: int = DEFAULT_MAX_LORAS  # in one step


class Scheduler:
    """The planner of each step, which it shares between the oldest and the shortest prompts.

    It plans a step while the one before still runs, as if no sequence will stop early. Blocks are
    cached or freed only once the steps that touch them have finished. A draft follows on from
    the newest token, so while drafts pay, each step is planned after the one before has finished.

    When blocks run out, the newest running sequence is preempted. It is swapped to host memory, not
    recomputed: decode has no embeddings to recompute it from.
    """

    def __init__(
        self,
        blocks: Allocator,
        layout: CacheLayout,
        limits: BatchLimits,
        draft_costs: DraftCosts | None = None,
    ) -> None:
        self.cache = KvCacheManager(blocks, layout, limits.tokens)
        self._block_size = layout.block_size
        self._limits = limits
        self._draft_costs = draft_costs
        self.waiting: deque[Sequence] = deque()
        self.handed_over: deque[Sequence] = deque()
        self.admitted: dict[Sequence, None] = {}  # oldest first
        self.in_flight: deque[Plan[Sequence]] = deque()  # oldest first
        self._removed: list[tuple[Plan[Sequence], Sequence]] = []  # each with the plan it waits for

    def add(self, sequence: Sequence) -> None:
        if sequence.block_table:
            # It brings its blocks and skips the queue, whose head may be waiting for just those.
            self.handed_over.append(sequence)
        else:
            self.waiting.append(sequence)

    def admit_at_once(self, sequence: Sequence) -> None:
        """Admit a prompt that waits alone. Left to the next plan, it would miss that step."""
        if sequence.prefill_only and list(self.waiting) == [sequence] and not self._is_preempting:
            self._admit_waiting(Plan())

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence, and free its KV blocks when no step uses them. Twice is harmless."""
        self.admitted.pop(sequence, None)
        for queue in (self.waiting, self.handed_over):
            if sequence in queue:
                queue.remove(sequence)
        if self.in_flight:
            self._removed.append((self.in_flight[-1], sequence))
        else:
            self.cache.free(sequence)

    def schedule(self) -> Plan[Sequence]:
        """Plan the next step. Unless the plan is empty, it is in flight until `finish`."""
        plan = Plan[Sequence]()
        # Preemption overlaps no other step. One before it may still free blocks or spoil them, and
        # a newcomer's transfer could overwrite a preempted sequence's blocks before they are saved.
        if self._is_preempting or (self.in_flight and self.in_flight[-1].has_drafts):
            return plan
        self._admit_handed_over()
        running = self._running()
        may_draft = self._may_draft(running)
        if (may_draft and self.in_flight) or not self._grow_block_tables(running, plan):
            return plan
        if not plan.swap_out:
            self._admit_waiting(plan)
        self._choose_chunks([*running, *(swap.sequence for swap in plan.swap_in)], plan)
        if may_draft and not plan.swap_out:
            self._add_drafts(plan)
        self.cache.plan_snapshots(plan.chunks)
        for chunk in plan.chunks:
            chunk.sequence.computed = chunk.end
            chunk.sequence.length += chunk.samples + len(chunk.draft)
        if not plan.is_empty:
            self.in_flight.append(plan)
        return plan

    def finish(self) -> None:
        """Note that the oldest step has run, and cache the blocks that it has filled.

        First remove each sequence whose KV it may have spoilt.
        """
        plan = self.in_flight.popleft()
        for chunk in plan.chunks[: plan.answers] if plan.has_drafts else ():
            if chunk.draft:
                _drop_rejected(chunk)
        for chunk in self.cache.that_may_need_a_commit(plan.chunks):
            self.cache.commit(chunk, is_sound=chunk.sequence in self.admitted)
        for last_plan, sequence in self._removed:
            if last_plan is plan:
                self.cache.free(sequence)
        self._removed = [each for each in self._removed if each[0] is not plan]

    @property
    def _is_preempting(self) -> bool:
        return bool(self.in_flight and self.in_flight[-1].swap_out)

    def _admit_handed_over(self) -> None:
        while self.handed_over and len(self.admitted) < self._limits.sequences:
            sequence = self.handed_over.popleft()
            self.admitted[sequence] = None
            sequence.state = SequenceState.LOADING
            sequence.admitted.set()

    def _choose_chunks(self, running: list[Sequence], plan: Plan[Sequence]) -> None:
        """Take a token of each answer, then only as much of the prompts as will not stall them."""
        answering: list[Sequence] = []
        prefilling: list[Sequence] = []
        adapters: set[object] = set()  # the oldest sequences' come first, so each gets its turn
        for sequence in running:
            if sequence.adapter and sequence.adapter not in adapters:
                if len(adapters) == self._limits.adapters:
                    continue
                adapters.add(sequence.adapter)
            if sequence.is_answering:
                answering.append(sequence)
            else:
                prefilling.append(sequence)
        budget = self._limits.tokens
        plan.chunks = [Chunk(each, each.computed, each.length) for each in answering[:budget]]
        plan.answers = len(plan.chunks)
        if plan.answers:
            budget = min(budget - plan.answers, self._limits.prompt_tokens_beside_answers)
        # While embeddings are on their way, a few tokens are not worth a step of their own.
        ready = [
            each
            for each in prefilling
            if each.loaded >= each.length or each.loaded - each.computed >= self._block_size
        ]
        if any(each.reader and each.reader.reads_logits for each in ready):
            budget = min(budget, max(self._limits.sequences, LEAST_SCORED_TOKENS))
        if ready:
            plan.chunks += self._share_among_prompts(ready, budget)

    def _may_draft(self, running: list[Sequence]) -> bool:
        costs = self._draft_costs
        if not costs or len(running) > costs.most_sequences:
            return False
        answering = (each for each in running if each.is_answering)
        return costs.may_pay([each.drafter for each in answering if each.drafter])

    def _add_drafts(self, plan: Plan[Sequence]) -> None:
        """A draft takes only the tokens and the rows that are left over."""
        answers = plan.chunks[: plan.answers]
        if not (answers and (costs := self._draft_costs)):
            return
        tokens = sum(chunk.end - chunk.start for chunk in plan.chunks)
        share, chance = (self._limits.tokens - tokens) // len(answers), costs.least_chance(tokens)
        drafts = [
            each.drafter.draft(min(share, self.cache.longest_draft(each)), chance)
            if each.drafter
            else Draft([], 0)
            for each in (chunk.sequence for chunk in answers)
        ]
        if not costs.pay(drafts, tokens):
            return
        for chunk, (token_ids, _) in zip(answers, drafts, strict=True):
            if token_ids and self.cache.try_grow(chunk.sequence, len(token_ids)):
                chunk.draft, plan.has_drafts = token_ids, True
                chunk.end += len(token_ids)

    def _share_among_prompts(self, prompts: list[Sequence], budget: int) -> list[Chunk[Sequence]]:
        """Those with less left than the oldest go first, but it keeps half of the step.

        Prompts of one length are thus read one after another, which gives the earliest answers.
        """
        oldest = prompts[0]
        kept = min(self.cache.chunk_end(oldest, budget) - oldest.computed, (budget + 1) // 2)
        shorter = sorted(
            (each for each in prompts if each.unread < oldest.unread), key=lambda each: each.unread
        )
        chunks = []
        for sequence in dict.fromkeys([*shorter, *prompts]):
            start, spare = sequence.computed, budget - kept
            if sequence is oldest:
                spare, kept = max(budget, kept), 0  # an image that ran whole may have taken it
            if spare > 0 and (end := self.cache.chunk_end(sequence, spare)) > start:
                chunks.append(Chunk(sequence, start, end, end == sequence.length))
                budget -= end - start
        return chunks

    def _grow_block_tables(self, running: list[Sequence], plan: Plan[Sequence]) -> bool:
        """Give each running sequence the blocks for its next token, preempting newest first.

        Those preempted leave `running`. Returns False if that must wait for the step in flight.
        """
        for sequence in self.cache.that_may_need_rows(running):
            while sequence in self.admitted and not self.cache.try_grow(sequence):
                if self.in_flight:
                    return False
                self._preempt(running.pop(), plan)
        return True

    def _preempt(self, sequence: Sequence, plan: Plan[Sequence]) -> None:
        if sequence.image_rows and sequence.window_table:
            # Its window would come back unshared, and might then not fit beside a prompt that
            # waits for its embedding rows.
            sequence.fail(Unavailable("the KV pool ran out while this prompt was being read"))
            self.remove(sequence)
            return
        keys = list(sequence.keys.of(sequence.transcript.token_ids, sequence.computed))
        plan.swap_out.append(SwapOut(sequence, self.cache.stored_rows(sequence), keys))
        sequence.stored_tokens = sequence.computed
        self.remove(sequence)
        sequence.state = SequenceState.WAITING
        self.waiting.appendleft(sequence)

    def _admit_waiting(self, plan: Plan[Sequence]) -> None:
        """Admit sequences from the head of the queue, until one has to wait for its blocks."""
        while self.waiting and len(self.admitted) < self._limits.sequences:
            sequence = first = self.waiting[0]
            try:
                if not self.cache.try_admit(first):
                    # Short ones may pass it, up to half of its length in all.
                    sequence = min(self.waiting, key=len)
                    passed_by = first.passed_by + len(sequence)
                    may_pass = first.swapped is None and passed_by <= len(first) // 2
                    if not (may_pass and self.cache.try_admit(sequence)):
                        return
                    first.passed_by = passed_by
            except Unavailable as error:
                self.waiting.remove(sequence)
                sequence.fail(error)
                continue
            self.waiting.remove(sequence)
            self.admitted[sequence] = None
            if sequence.swapped is None:
                sequence.state = SequenceState.LOADING
                sequence.admitted.set()
            else:
                sequence.state = SequenceState.RUNNING
                rows = self.cache.stored_rows(sequence)
                plan.swap_in.append(SwapIn(sequence, rows, sequence.cached_blocks))

    def _running(self) -> list[Sequence]:
        """Those with tokens left to plan."""
        running = SequenceState.RUNNING
        return [
            each
            for each in self.admitted
            if each.state is running and each.length < each.final_length
        ]


def _drop_rejected(chunk: Chunk[Sequence]) -> None:
    """Shorten a chunk that has run to the tokens that its answer has kept."""
    sequence = chunk.sequence
    sequence.length = len(sequence)
    chunk.end = sequence.computed = sequence.length - 1
    if sequence.drafter:
        sequence.drafter.count_accepted(max(0, chunk.end - chunk.start - 1))
