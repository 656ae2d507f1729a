"""Paged attention, against the plain formula."""

import pytest
import torch

from tests.support.runners import plain_layout, sequence
from triptych.runner.attention.paged import PagedAttention
from triptych.runner.batch import pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.plan import Chunk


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
        attention = PagedAttention(cache, pack(chunks, BlockTables(plain_layout(4), cache.device)))
        query, *entries = map(torch.cat, zip(*parts, strict=True))
        return attention(1, query, torch.stack(entries, dim=1), 0.3, window)

    def plain(query, key, value):
        key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        visible = torch.ones(len(key), len(key)).tril().triu(1 - (window or len(key))).bool()
        scores = (torch.einsum("qhd,khd->hqk", query, key) * 0.3).masked_fill(~visible, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)

    cuts = [2, 8, 599, 7]
    step([(0, cut) for cut in cuts])
    expected = torch.cat([plain(*qkv)[cut:] for qkv, cut in zip(tensors, cuts, strict=True)])
    torch.testing.assert_close(step(list(zip(cuts, lengths, strict=True))), expected)
