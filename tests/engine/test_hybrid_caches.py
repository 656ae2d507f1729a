"""Windows and recurrent states under the scheduler, with tuples of tokens standing for tensors."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.runners import sequence
from triptych.engine.scheduler import BatchLimits, Scheduler
from triptych.engine.sequence import SequenceState
from triptych.errors import Unavailable
from triptych.memory.allocator import Allocator
from triptych.memory.layout import CacheLayout, FullKv, RecurrentState, WindowKv

BLOCK_SIZE, LONGEST, IMAGE = 4, 72, range(6, 13)
FULL = FullKv(1, 1)
LAYERS = {
    "window": [FULL, WindowKv(1, 1, 6), WindowKv(1, 1, 6)],
    "window that looks ahead": [FULL, WindowKv(1, 1, 9, bidirectional_tokens=len(IMAGE))],
    "state": [FULL, RecurrentState("", (4,), (10,))],
    "both": [FULL, WindowKv(1, 1, 3), RecurrentState("", (4,), (4,))],
}
# How many tokens a prompt shares with the others, how many it has of its own, and its answer's.
REQUESTS = st.tuples(st.sampled_from([0, 9, 16, 40]), st.integers(1, 16), st.integers(1, 16))


class Simulation:
    """Runs plans as late as the engine may, and checks all that each chunk reads."""

    def __init__(self, layout, step_tokens, spare_rows):
        self.layout = layout
        self.rows = Allocator(layout.most_rows(LONGEST, step_tokens) + spare_rows)
        self.scheduler = Scheduler(self.rows, layout, BatchLimits(4, step_tokens, step_tokens))
        self.contents = [{} for _ in range(self.rows.capacity)]
        self.most_rows = layout.most_rows(LONGEST, step_tokens)
        self.tokens_computed = 0

    def answer(self, sequences):
        for each in sequences:
            self.scheduler.add(each)
        while self.scheduler.admitted or self.scheduler.waiting or self.scheduler.in_flight:
            plan = self.scheduler.schedule()
            loading = [each for each in sequences if each.state is SequenceState.LOADING]
            assert self.scheduler.in_flight or loading
            for each in loading:
                each.state = SequenceState.RUNNING
            if len(self.scheduler.in_flight) > (0 if plan.is_empty else 1):
                self.run(self.scheduler.in_flight[0])
                self.scheduler.finish()
                for each in list(self.scheduler.admitted):
                    if each.transcript.finish:
                        self.scheduler.remove(each)
        assert self.rows.used == 0

    def run(self, plan):
        for swap in plan.swap_out:
            swap.sequence.swapped = [dict(self.contents[row]) for row in swap.blocks]
        for swap in plan.swap_in:
            pairs = list(zip(swap.blocks, swap.sequence.swapped, strict=True))
            for row, saved in pairs[swap.cached_blocks :]:
                self.contents[row] = saved
            swap.sequence.swapped = None
        for chunk in plan.chunks:
            self.copy(chunk.restore_from, chunk.sequence.state_rows)
            self.compute(chunk)
            self.copy(chunk.sequence.state_rows, chunk.save_to)

    def copy(self, source, destination):
        for from_row, to_row in zip(source, destination, strict=False):
            self.contents[to_row] = dict(self.contents[from_row])

    def compute(self, chunk):
        each, layout = chunk.sequence, self.layout
        tokens = each.transcript.token_ids
        for at in range(chunk.end):
            tables = {"full": each.block_table[at // BLOCK_SIZE]}
            if layout.lanes and at > chunk.start - layout.window:
                tables |= dict(enumerate(each.window_table[at // BLOCK_SIZE]))
            for name, row in tables.items():
                if at >= chunk.start:
                    self.contents[row][at % BLOCK_SIZE] = name, tokens[: at + 1]
                assert self.contents[row][at % BLOCK_SIZE] == (name, tokens[: at + 1])
        assert len(each.state_rows) == layout.state_rows
        for piece, row in enumerate(each.state_rows):
            assert not chunk.start or self.contents[row] == {
                "state": (piece, tokens[: chunk.start])
            }
            self.contents[row] = {"state": (piece, tokens[: chunk.end])}
        if layout.bidirectional_tokens:
            assert not any(image.start < chunk.end < image.stop for image in each.image_spans)
        held = len(each.block_table) + layout.lanes * len(each.window_table) + len(each.state_rows)
        assert held + len(chunk.restore_from) <= self.most_rows
        self.tokens_computed += chunk.end - chunk.start
        if chunk.samples:
            each.transcript.append(2)


def request(number, shared, own, answer):
    each = sequence(shared + own, answer)
    each.transcript.token_ids[shared] = 3 + number
    each.image_spans = [IMAGE] if shared >= IMAGE.stop else []
    return each


@settings(deadline=None, derandomize=True, max_examples=400)
@given(
    st.sampled_from(list(LAYERS)),
    st.lists(st.lists(REQUESTS, min_size=1, max_size=6), min_size=1, max_size=3),
    st.integers(1, 20),
    st.sampled_from([0, 5, 20, 200]),
)
def test_every_chunk_reads_its_own_past_and_every_answer_ends(layers, waves, step_tokens, spare):
    simulation = Simulation(CacheLayout(LAYERS[layers], BLOCK_SIZE, 4), step_tokens, spare)
    for wave in waves:
        sequences = [request(number, *shape) for number, shape in enumerate(wave)]
        simulation.answer(sequences)
        assert all(each.transcript.finish for each in sequences)


def test_a_state_is_saved_where_two_prompts_have_parted():
    simulation = Simulation(CacheLayout(LAYERS["state"], BLOCK_SIZE, 4), 100, 200)
    computed = []
    for number in range(3):
        simulation.tokens_computed = 0
        each = request(number, shared=40, own=30, answer=1)
        each.image_spans = []
        simulation.answer([each])
        computed.append(simulation.tokens_computed)
    assert computed == [70, 70, 30]


def test_an_answer_keeps_only_its_newest_snapshot():
    layout = CacheLayout(LAYERS["state"], BLOCK_SIZE, 4)
    simulation = Simulation(layout, 100, 200)
    simulation.answer([sequence(3, max_tokens=62)])
    assert simulation.rows.cached == 64 // BLOCK_SIZE + layout.state_rows


def test_a_prompt_that_holds_embedding_rows_and_a_window_is_refused_and_not_swapped():
    rows = Allocator(9)
    scheduler = Scheduler(rows, CacheLayout(LAYERS["window"], BLOCK_SIZE, 4), BatchLimits(2, 5, 5))
    answer, prompt = sequence(4, max_tokens=9), request(0, shared=0, own=8, answer=1)
    prompt.image_rows = [0]
    for each in (answer, prompt):
        scheduler.add(each)
    scheduler.schedule()
    answer.state = prompt.state = SequenceState.RUNNING
    scheduler.schedule()
    answer.transcript.append(2)
    scheduler.finish()
    assert not scheduler.schedule().swap_out
    assert isinstance(prompt.outputs.get_nowait(), Unavailable)
    assert list(scheduler.admitted) == [answer]
