"""Paged attention for a whole batch in one Triton launch.

torch's own `varlen_attn` would need blocks of 256 tokens and 16-bit types. This takes any block
size and float32, and Triton's interpreter runs it without a GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych.runner.batch import Batch

DECODE_QUERIES, PROMPT_QUERIES = 16, 64  # queries in one program


def paged_attention(
    query: Tensor, cache: Tensor, batch: Batch, scale: float, window: int
) -> Tensor:
    """Attend over one layer's `cache`, which holds the new keys and values already.

    `query` and the result are `[tokens, heads, head size]`.
    """
    query = query.contiguous()
    output = torch.empty_like(query)
    _, block_size, _, kv_heads, head_size = cache.shape
    group = query.shape[1] // kv_heads
    most_queries = max(batch.query_lengths) * group
    query_count = DECODE_QUERIES if most_queries <= DECODE_QUERIES else PROMPT_QUERIES
    _attend[triton.cdiv(most_queries, query_count), len(batch.query_lengths), kv_heads](
        output,
        query,
        cache,
        batch.block_tables,
        batch.query_starts,
        batch.context_ends,
        batch.block_tables.stride(0),
        scale,
        window=window,
        block_stride=cache.stride(0),
        block_size=block_size,
        kv_heads=kv_heads,
        group=group,
        head_size=head_size,
        padded_size=max(16, triton.next_power_of_2(head_size)),
        query_count=query_count,
        key_count=128 // query.itemsize,  # what fits in shared memory
    )
    return output


@triton.jit(do_not_specialize=["table_stride"])  # type: ignore[untyped-decorator]
def _attend(
    output: tl.tensor,
    query: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    query_starts: tl.tensor,
    context_ends: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.constexpr,
    block_stride: tl.constexpr,
    block_size: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    padded_size: tl.constexpr,
    query_count: tl.constexpr,
    key_count: tl.constexpr,
) -> None:
    """Attend with some of one sequence's queries, for one KV head.

    The queries are numbered by token and then by head.
    """
    first, sequence, kv_head = tl.program_id(0) * query_count, tl.program_id(1), tl.program_id(2)
    start = tl.load(query_starts + sequence)
    tokens = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
    if first >= tokens * group:
        return
    before = tl.load(context_ends + sequence).to(tl.int32) - tokens
    numbers, columns = first + tl.arange(0, query_count), tl.arange(0, padded_size)[None, :]
    heads = (start + numbers // group) * (kv_heads * group) + kv_head * group + numbers % group
    places = heads[:, None] * head_size + columns
    is_real = (numbers < tokens * group)[:, None] & (columns < head_size)
    queries = tl.load(query + places, is_real, 0.0)
    positions = before + numbers // group

    end = before + tl.minimum(tokens, (first + query_count - 1) // group + 1)
    begin = 0
    if window:
        begin = tl.maximum(before + first // group - window + 1, 0)
    # A masked score is finite, since two infinities would subtract to NaN.
    largest = tl.full([query_count], -1e30, tl.float32)
    total = tl.zeros([query_count], tl.float32)
    sums = tl.zeros([query_count, padded_size], tl.float32)
    for offset in range(begin, end, key_count):
        at = offset + tl.arange(0, key_count)
        # Nothing past the end is read: another sequence's slot might hold NaN.
        blocks = tl.load(block_tables + sequence * table_stride + at // block_size, at < end, 0)
        entries = blocks * block_stride + (at % block_size * 2 * kv_heads + kv_head) * head_size
        is_stored = (at < end)[:, None] & (columns < head_size)
        keys = tl.load(cache + entries[:, None] + columns, is_stored, 0.0)
        values = tl.load(cache + entries[:, None] + kv_heads * head_size + columns, is_stored, 0.0)

        back = positions[:, None] - at[None, :]
        is_seen = back >= 0
        if window:
            is_seen &= back < window
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(is_seen, scores, -1e30)
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
        total = total * fade + tl.sum(weights, 1)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee"
        )
        largest = raised
    tl.store(output + places, sums / total[:, None], is_real)
