"""The scheduler's and the sampler's invariants, and attention against the plain formula."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.runners import sequence, transcript
from triptych.engine.attention import PagedAttention
from triptych.engine.batch import pack
from triptych.engine.sampler import sample
from triptych.engine.scheduler import Chunk, Limits, Scheduler
from triptych.engine.sequence import State
from triptych.memory.allocator import Allocator


@settings(deadline=None, derandomize=True, max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 16), st.integers(1, 16)), min_size=1), st.integers(1, 20))
def test_every_sequence_ends_and_no_block_has_two_owners(shapes, budget):
    blocks = Allocator(8)
    scheduler = Scheduler(blocks, 4, Limits(5, budget, budget))
    unfinished = [sequence(*shape) for shape in shapes]
    for each in unfinished:
        scheduler.add(each)
    while unfinished:
        plan = scheduler.schedule()
        loading = [each for each in unfinished if each.state is State.LOADING]
        assert plan.sequences or loading
        assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= budget
        owned = [block for each in unfinished for block in each.block_table]
        assert len(owned) == len(set(owned)) == blocks.used
        unsaved = {block for _, table in plan.swap_out for block in table}
        for each in loading:
            assert not unsaved & set(each.block_table)
            each.state = State.RUNNING
        for each, table in plan.swap_out:
            each.swapped = table
        for each in plan.swap_in:
            assert len(each.swapped) <= len(each.block_table)
            each.swapped = None
        for chunk in plan.chunks:
            assert chunk.end <= 4 * len(chunk.sequence.block_table)
            chunk.sequence.computed = chunk.end
            if chunk.samples and chunk.sequence.transcript.append(2).finish:
                scheduler.remove(chunk.sequence)
                unfinished.remove(chunk.sequence)
    assert blocks.used == 0


async def test_a_large_reservation_is_not_starved_by_small_ones():
    rows, order = Allocator(4), []

    async def take(count):
        async with rows.reserve(count):
            order.append(count)

    async with rows.reserve(2):
        waiting = [asyncio.create_task(take(count)) for count in (3, 4, 1, 0)]
        await asyncio.sleep(0)
        waiting[0].cancel()
    await asyncio.wait(waiting)
    assert (order, rows.used) == ([0, 4, 1], 0)


def test_a_double_release_is_caught():
    rows = Allocator(2)
    taken = rows.allocate(1)
    rows.release(taken)
    with pytest.raises(RuntimeError, match="not allocated"):
        rows.release(taken)


@pytest.mark.parametrize("window", [None, 5])
def test_attention_reads_only_a_sequences_own_slots(window):
    torch.manual_seed(0)
    cache = torch.full((200, 2, 4, 2, 2, 8), torch.nan)
    lengths, free = [3, 9, 600, 14], torch.randperm(200).tolist()
    sequences = [sequence(length) for length in lengths]
    for each in sequences:
        each.block_table = [free.pop() for _ in range(-(-len(each) // 4))]
    tensors = [[torch.randn(length, heads, 8) for heads in (4, 2, 2)] for length in lengths]

    def step(spans):
        chunks = [Chunk(each, *span) for each, span in zip(sequences, spans, strict=True)]
        parts = [[t[slice(*span)] for t in qkv] for qkv, span in zip(tensors, spans, strict=True)]
        attention = PagedAttention(cache, pack(chunks, 4, cache.device))
        return attention(1, *map(torch.cat, zip(*parts, strict=True)), 0.3, window)

    def plain(query, key, value):
        key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        visible = torch.ones(len(key), len(key)).tril().triu(1 - (window or len(key))).bool()
        scores = (torch.einsum("qhd,khd->hqk", query, key) * 0.3).masked_fill(~visible, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)

    cuts = [2, 8, 599, 7]
    step([(0, cut) for cut in cuts])
    expected = torch.cat([plain(*qkv)[cut:] for qkv, cut in zip(tensors, cuts, strict=True)])
    torch.testing.assert_close(step(list(zip(cuts, lengths, strict=True))), expected)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 8, 1.0, 0), (0.5, 3, 1.0, 0), (2.0, 6, 0.7, 0), (1.0, 99, 1e-9, 0), (1.5, 8, 1.0, 0.4)],
)
def test_draws_follow_transformers_distribution(temperature, top_k, top_p, min_p):
    logits, draws = torch.tensor([[0.1, 2.0, -1.0, 1.5, 0.7, 1.0, -0.5, 0.4]]), 4000
    warped = TemperatureLogitsWarper(temperature)(None, logits)
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, warped))
    warped = MinPLogitsWarper(min_p)(None, warped)
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    by_seed = [transcript(1, seed=seed, **options) for seed in range(draws // 2)]
    by_index = [transcript(1, **options) for _ in range(draws // 2)]
    for index, each in enumerate(by_index):
        each.token_ids += [1] * index
    counts = Counter(each.token_id for each in sample(logits.repeat(draws, 1), by_seed + by_index))
    for token_id, probability in enumerate(warped.softmax(-1)[0].tolist()):
        assert counts[token_id] / draws == pytest.approx(probability, abs=0.03 * (probability > 0))


def test_a_choice_is_the_same_alone_and_in_a_batch_of_other_options():
    options = [
        {"temperature": 0, "logprobs": 3},
        {"top_k": 3, "logprobs": 0},
        {"top_k": 20, "top_p": 0.6, "logit_bias": {5: 2.0, 9: -3.0}},
        {"temperature": 0.4, "min_p": 0.2, "repetition_penalty": 3},
        {"temperature": 0, "presence_penalty": 2, "frequency_penalty": 1},
        {
            "top_p": 0.9,
            "repetition_penalty": 0.5,
            "min_tokens": 9,
            "stop_token_ids": frozenset([7]),
        },
    ]
    transcripts = [transcript(2, 99, seed, **each) for seed, each in enumerate(options)]
    for logits in torch.randn(30, len(options), 50, generator=torch.Generator().manual_seed(0)):
        # Copies, which work out their penalties afresh.
        fresh = [replace(each, token_ids=list(each.token_ids)) for each in transcripts]
        alone = [sample(logits[at, None].clone(), [each])[0] for at, each in enumerate(fresh)]
        assert sample(logits, transcripts) == alone
        for each, choice in zip(transcripts, alone, strict=True):
            each.append(*choice)
