"""The scheduler's invariants, with a step in flight while it plans the next."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.runners import plain_layout, sequence
from triptych.engine.scheduler import BatchLimits, Scheduler
from triptych.engine.sequence import SequenceState
from triptych.memory.allocator import Allocator

# A prompt's length, max_tokens, and after how many tokens it stops early.
SHAPES = st.tuples(st.integers(1, 16), st.integers(1, 16), st.integers(1, 20))


@settings(deadline=None, derandomize=True, max_examples=200)
@given(st.lists(SHAPES, min_size=1), st.integers(1, 20))
def test_every_sequence_ends_and_no_block_has_two_owners(shapes, budget):
    blocks = Allocator(8)
    scheduler = Scheduler(blocks, plain_layout(4), BatchLimits(5, budget, budget))
    stops = {}
    for number, (length, max_tokens, stop) in enumerate(shapes):
        each = sequence(length, max_tokens)
        each.transcript.token_ids[0] = number  # so that none shares a block
        stops[each] = stop
        scheduler.add(each)
    unfinished = set(stops)
    while unfinished or scheduler.in_flight:
        plan = scheduler.schedule()
        loading = [each for each in unfinished if each.state is SequenceState.LOADING]
        assert scheduler.in_flight or loading
        assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= budget
        owned = [block for each in stops for block in each.block_table]
        assert len(owned) == len(set(owned)) == blocks.used
        swaps = [swap for each in scheduler.in_flight for swap in each.swap_out]
        unsaved = {block for swap in swaps for block in swap.blocks}
        assert not swaps or len(scheduler.in_flight) == 1
        for each in loading:
            assert not unsaved & set(each.block_table)
            each.state = SequenceState.RUNNING
        if not scheduler.in_flight or (not plan.is_empty and len(scheduler.in_flight) == 1):
            continue

        oldest, ended = scheduler.in_flight[0], []
        for swap in oldest.swap_out:
            swap.sequence.swapped = swap.blocks
        for each in (swap.sequence for swap in oldest.swap_in):
            each.swapped = None
        for chunk in oldest.chunks:
            each = chunk.sequence
            assert chunk.end <= 4 * len(each.block_table)  # even if it has ended since
            if chunk.samples and each in unfinished:
                assert chunk.end == len(each)
                token = each.transcript.append(2)
                if token.finish or token.index + 1 == stops[each]:
                    ended.append(each)
        scheduler.finish()
        for each in ended:
            scheduler.remove(each)
            unfinished.remove(each)
    assert blocks.used == 0
