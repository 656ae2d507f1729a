"""The scheduler's invariants."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.runners import sequence
from triptych.engine.scheduler import BatchLimits, Scheduler
from triptych.engine.sequence import SequenceState
from triptych.memory.allocator import Allocator


@settings(deadline=None, derandomize=True, max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 16), st.integers(1, 16)), min_size=1), st.integers(1, 20))
def test_every_sequence_ends_and_no_block_has_two_owners(shapes, budget):
    blocks = Allocator(8)
    scheduler = Scheduler(blocks, 4, BatchLimits(5, budget, budget))
    unfinished = [sequence(*shape) for shape in shapes]
    for each in unfinished:
        scheduler.add(each)
    while unfinished:
        plan = scheduler.schedule()
        loading = [each for each in unfinished if each.state is SequenceState.LOADING]
        assert plan.sequences or loading
        assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= budget
        owned = [block for each in unfinished for block in each.block_table]
        assert len(owned) == len(set(owned)) == blocks.used
        unsaved = {block for swap in plan.swap_out for block in swap.blocks}
        for each in loading:
            assert not unsaved & set(each.block_table)
            each.state = SequenceState.RUNNING
        for swap in plan.swap_out:
            swap.sequence.swapped = swap.blocks
        for each in (swap.sequence for swap in plan.swap_in):
            assert len(each.swapped) <= len(each.block_table)
            each.swapped = None
        for chunk in plan.chunks:
            assert chunk.end <= 4 * len(chunk.sequence.block_table)
            chunk.sequence.computed = chunk.end
            if chunk.samples and chunk.sequence.transcript.append(2).finish:
                scheduler.remove(chunk.sequence)
                unfinished.remove(chunk.sequence)
    assert blocks.used == 0
