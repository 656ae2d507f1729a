"""Seeded state machines: no row ever has two owners, and none is lost."""

import asyncio
from collections import Counter

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    invariant,
    multiple,
    rule,
)

from tests.support.runners import plain_layout
from triptych import v1 as pb
from triptych.engine.scheduler import BatchLimits, Scheduler
from triptych.engine.sequence import Sequence, SequenceState
from triptych.errors import NotFound
from triptych.memory.pool import Pool
from triptych.protocol.block_keys import BlockKeys
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.sampling.transcript import Transcript
from triptych.transfer.leases import Leases
from triptych.transfer.service import TransferService

BLOCKS, BLOCK_SIZE = 10, 4
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=6)
HOLDERS = st.sampled_from(["", "gateway-a-1", "gateway-a-2", "gateway-b-1"])


class SlowAgent:
    """Each write lasts until the machine ends it."""

    def __init__(self):
        self.writes = []

    async def write(self, pool, rows, destination):
        self.writes.append((rows, done := asyncio.Future()))
        return await done


class PoolMachine(RuleBasedStateMachine):
    """One KV pool under its scheduler, its prefix cache, its leases and its writes at once.

    `self.contents` stands for the tensor: what was last computed into each slot.
    """

    sequences, tickets = Bundle("sequences"), Bundle("tickets")

    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.pool = Pool("kv", BLOCKS, {"kv": (1,)}, torch.float32, torch.device("cpu"))
        self.scheduler = Scheduler(
            self.pool.allocator, plain_layout(BLOCK_SIZE), BatchLimits(4, 7, 3)
        )
        self.leases = Leases(pb.Owner(), "model", ttl_seconds=1000)
        self.agent = SlowAgent()
        self.service = TransferService(self.agent, self.leases, self.pool)
        self.contents = [[None] * BLOCK_SIZE for _ in range(BLOCKS)]
        self.live, self.ever, self.promised, self.calls = [], [], {}, []
        self.saved_by_key = {}

    def on_loop(self, function):
        async def run():
            result = function()
            for _ in range(4):
                await asyncio.sleep(0)
            return result

        return self.loop.run_until_complete(run())

    def read(self, blocks, count):
        return [slot for block in blocks for slot in self.contents[block]][:count]

    @staticmethod
    def expected(sequence, count):
        return [tuple(sequence.transcript.token_ids[: at + 1]) for at in range(count)]

    @rule(target=sequences, opening=st.sampled_from([0, 4, 9]), rest=TOKENS)
    def add(self, opening, rest):
        prompt = [1] * opening + rest
        transcript = Transcript(prompt, len(prompt), SamplingParams(12, 0), frozenset())
        self.live.append(
            Sequence(transcript, [list(range(len(prompt)))], BlockKeys(BLOCK_SIZE, b"", {}))
        )
        self.scheduler.add(self.live[-1])
        self.ever.append(self.live[-1])
        return self.live[-1]

    @rule(steps=st.integers(1, 6), token_id=st.integers(0, 1))
    def step(self, steps, token_id):
        """Like the engine, it may end with a step planned and still to run."""
        for _ in range(steps):
            is_idle = self.scheduler.schedule().is_empty
            if len(self.scheduler.in_flight) > (0 if is_idle else 1):
                self.run_oldest(token_id)
            for sequence in self.live:
                if sequence.state is SequenceState.LOADING:
                    sequence.state = SequenceState.RUNNING

    def run_oldest(self, token_id):
        plan = self.scheduler.in_flight[0]
        for swap in plan.swap_out:
            swap.sequence.swapped = [list(self.contents[block]) for block in swap.blocks]
            for key, saved in zip(swap.keys, swap.sequence.swapped, strict=False):
                assert self.saved_by_key.setdefault(key, list(saved)) == saved
        for swap in plan.swap_in:
            blocks = list(zip(swap.blocks, swap.sequence.swapped, strict=True))
            for block, saved in blocks[swap.cached_blocks :]:
                self.contents[block] = saved
            swap.sequence.swapped = None
        for chunk in plan.chunks:
            self.compute(chunk, token_id)
        self.scheduler.finish()
        for sequence in self.live:
            if sequence.transcript.finish:
                self.leave(sequence)

    def compute(self, chunk, token_id):
        """Even for a sequence that has left, as on a GPU."""
        sequence, values = chunk.sequence, self.expected(chunk.sequence, chunk.end)
        assert chunk.start >= sequence.cached_blocks * BLOCK_SIZE  # which others may be reading
        for at in range(chunk.start, chunk.end):
            self.contents[sequence.block_table[at // BLOCK_SIZE]][at % BLOCK_SIZE] = values[at]
        if chunk.samples:
            sequence.transcript.append(token_id)

    def written(self, sequence):
        """How many of its tokens are in its blocks. `computed` counts those in flight too."""
        plans = self.scheduler.in_flight
        if any(swap.sequence is sequence for plan in plans for swap in plan.swap_in):
            return 0
        starts = [each.start for plan in plans for each in plan.chunks if each.sequence is sequence]
        return min(starts, default=sequence.computed)

    @rule(sequence=consumes(sequences))
    def leave(self, sequence):
        self.scheduler.remove(sequence)
        self.live = [each for each in self.live if each is not sequence]

    @rule(target=tickets, sequence=sequences, holder=HOLDERS)
    def lease(self, sequence, holder):
        if not (sequence.block_table and self.written(sequence)):
            return multiple()

        def issue():
            try:
                return self.leases.issue(self.pool, sequence.block_table, pb.KvContent(), holder)
            except NotFound:
                return None

        if not (ticket := self.on_loop(issue)):
            return multiple()
        self.promised[ticket.lease_id] = self.expected(sequence, self.written(sequence))
        return ticket

    @rule(ticket=tickets)
    def release_or_expire(self, ticket):
        self.on_loop(lambda: self.leases.release(ticket.lease_id))

    @rule(holder=HOLDERS)
    def release_holder(self, holder):
        self.on_loop(lambda: self.leases.release_holder(holder))

    @rule()
    def clear_cache(self):
        self.pool.allocator.forget_all()

    @rule()
    def gateway_dies(self):
        self.on_loop(lambda: self.leases.release_holders("gateway-a"))

    @rule(ticket=tickets, caller_leaves=st.booleans())
    def start_write(self, ticket, caller_leaves):
        rows = [pb.Range(count=ticket.tensors[0].shape[0])]
        request = pb.TransferRequest(ticket=ticket, transfer_id=str(len(self.calls)), rows=rows)
        call = self.on_loop(lambda: asyncio.ensure_future(self.service.Transfer(request, None)))
        self.calls.append(call)
        assert call.done() == (self.leases.find(ticket.lease_id) is None)
        if call.done():
            assert isinstance(call.exception(), NotFound)
            return
        self.promised[self.agent.writes[-1][1]] = self.promised[ticket.lease_id]
        if caller_leaves:
            self.on_loop(call.cancel)

    @rule()
    def end_write(self):
        if self.agent.writes:
            self.on_loop(lambda: self.agent.writes.pop(0)[1].set_result("cma"))

    @invariant()
    def everyone_reads_their_own_data_and_every_block_is_accounted_for(self):
        holdings = [
            (each.block_table, self.expected(each, self.written(each)))
            for each in self.ever
            if each.block_table
        ]
        holdings += [(rows, self.promised[done]) for rows, done in self.agent.writes]
        holdings += [
            (lease.rows, promise)
            for key, promise in self.promised.items()
            if (lease := self.leases.find(key))
        ]
        for blocks, values in holdings:
            assert self.read(blocks, len(values)) == values
        assert len(Counter(block for blocks, _ in holdings for block in blocks)) == (
            self.pool.allocator.used
        )

    def teardown(self):
        while self.scheduler.in_flight:
            self.run_oldest(0)
        for sequence in self.live:
            self.scheduler.remove(sequence)
        for key in self.promised:
            self.on_loop(lambda key=key: self.leases.release(key))
        while self.agent.writes:
            self.end_write()
        self.loop.close()
        assert (self.pool.allocator.used, len(self.leases)) == (0, 0)


TestPool = PoolMachine.TestCase
TestPool.settings = settings(
    deadline=None, derandomize=True, max_examples=150, stateful_step_count=60
)
