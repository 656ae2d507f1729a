"""Paged attention for a whole batch in one Triton launch, or two for a small batch of answers.

torch's own `varlen_attn` would need blocks of 256 tokens and 16-bit types. This takes any block
size and float32, and Triton's interpreter runs it without a GPU.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych.runner.batch import Batch

DECODE_QUERIES, PROMPT_QUERIES = 16, 64  # queries in one program
USUAL_HEAD_SIZE = 128  # with larger heads, a program takes fewer queries and keys at a time
SMALLEST_TILE = 16  # that `tl.dot` takes
PROGRAMS_PER_PROCESSOR = 2
MOST_SPLITS = 64
SHORTEST_SPLIT = 256  # keys


class TritonAttention:
    """A `StepAttention` that never waits for the device, so that a CUDA graph can capture it."""

    def __init__(self, cache: Tensor, batch: Batch) -> None:
        block_size = cache.shape[2]
        self._cache = cache
        self._batch = batch
        self._slots = batch.slot_mapping // block_size, batch.slot_mapping % block_size

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        scale: float,
        window: int | None,
    ) -> Tensor:
        cache = self._cache.select(1, layer)
        if key is not None and value is not None:
            cache.index_put_(self._slots, torch.stack((key, value), dim=1))
        return paged_attention(query, cache, self._batch, scale, window or 0)


def paged_attention(
    query: Tensor, cache: Tensor, batch: Batch, scale: float, window: int
) -> Tensor:
    """Attend over one layer's `cache`, which holds the new keys and values already.

    `query` and the result are `[tokens, heads, head size]`.
    """
    query = query.contiguous()
    output = torch.empty_like(query)
    tokens, heads, _ = query.shape
    _, block_size, _, kv_heads, head_size = cache.shape
    group = query.shape[1] // kv_heads
    most_queries = max(batch.query_lengths) * group
    padded_size = max(SMALLEST_TILE, triton.next_power_of_2(head_size))
    shrink = triton.cdiv(padded_size, USUAL_HEAD_SIZE)
    query_count = DECODE_QUERIES if most_queries <= DECODE_QUERIES else PROMPT_QUERIES
    query_count = max(SMALLEST_TILE, query_count // shrink)
    sequences = len(batch.query_lengths)
    splits = _count_splits(sequences * kv_heads, query.device) if most_queries == group else 1
    # Each split's own output, and the logarithm of its total weight.
    parts, log_totals = output, output
    if splits > 1:
        parts = query.new_empty(tokens, heads, splits, head_size, dtype=torch.float32)
        log_totals = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    _attend[triton.cdiv(most_queries, query_count), sequences, kv_heads * splits](
        parts,
        log_totals,
        query,
        cache,
        batch.block_tables,
        batch.query_starts,
        batch.context_ends,
        batch.horizons,
        batch.block_tables.stride(0),
        scale,
        window=window,
        block_stride=cache.stride(0),
        block_size=block_size,
        kv_heads=kv_heads,
        group=group,
        head_size=head_size,
        padded_size=padded_size,
        query_count=query_count,
        key_count=max(SMALLEST_TILE, 128 // query.itemsize // shrink),  # what fits in shared memory
        splits=splits,
        shortest_split=SHORTEST_SPLIT,
    )
    if splits > 1:
        _merge[tokens * heads,](
            output, parts, log_totals, splits=splits, head_size=head_size, padded_size=padded_size
        )
    return output


def _count_splits(programs: int, device: torch.device) -> int:
    """How many programs share each answer's context, so that a small batch fills the GPU.

    It does not depend on the contexts' lengths, which a CUDA graph would fix.
    """
    wanted = triton.cdiv(PROGRAMS_PER_PROCESSOR * _processors(device), programs)
    return int(min(triton.next_power_of_2(wanted), MOST_SPLITS))


@functools.cache
def _processors(device: torch.device) -> int:
    if device.type == "cpu":  # Triton's interpreter
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@triton.jit(do_not_specialize=["table_stride"])  # type: ignore[untyped-decorator]
def _attend(
    output: tl.tensor,
    log_totals: tl.tensor,
    query: tl.tensor,
    cache: tl.tensor,
    block_tables: tl.tensor,
    query_starts: tl.tensor,
    context_ends: tl.tensor,
    horizons: tl.tensor,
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
    splits: tl.constexpr,
    shortest_split: tl.constexpr,
) -> None:
    """Attend with some of one sequence's queries, for one KV head and one split of its keys.

    The queries are numbered by token and then by head.
    """
    first, sequence = tl.program_id(0) * query_count, tl.program_id(1)
    kv_head, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    start = tl.load(query_starts + sequence)
    tokens = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
    if first >= tokens * group:
        return
    before = tl.load(context_ends + sequence).to(tl.int32) - tokens
    numbers, columns = first + tl.arange(0, query_count), tl.arange(0, padded_size)[None, :]
    heads = (start + numbers // group) * (kv_heads * group) + kv_head * group + numbers % group
    is_real = (numbers < tokens * group)[:, None] & (columns < head_size)
    queries = tl.load(query + heads[:, None] * head_size + columns, is_real, 0.0)
    positions = before + numbers // group
    last_seen = positions
    if horizons is not None:
        is_query = numbers < tokens * group
        last_seen = tl.load(horizons + start + numbers // group, is_query, 0).to(tl.int32)

    end = tl.minimum(before + tokens, tl.max(last_seen, 0) + 1)
    begin = 0
    if window:
        begin = tl.maximum(before + first // group - window + 1, 0)
    if splits > 1:
        share = tl.maximum(tl.cdiv(end - begin, splits * key_count) * key_count, shortest_split)
        begin = begin + split * share
        end = tl.minimum(end, begin + share)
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

        is_seen = (at[None, :] <= last_seen[:, None]) & (at < end)[None, :]
        if window:
            is_seen &= positions[:, None] - at[None, :] < window
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(is_seen, scores, -1e30)
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
        total = total * fade + tl.sum(weights, 1)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee"
        )
        largest = raised
    total = tl.maximum(total, 1e-30)  # a split past a short context's end has no keys
    parts = heads * splits + split
    tl.store(output + parts[:, None] * head_size + columns, sums / total[:, None], is_real)
    if splits > 1:
        tl.store(log_totals + parts, largest + tl.log(total), numbers < tokens * group)


@triton.jit  # type: ignore[untyped-decorator]
def _merge(
    output: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.constexpr,
    head_size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """Average one head's splits, each by its total weight."""
    head = tl.program_id(0)
    own, columns = head * splits + tl.arange(0, splits), tl.arange(0, padded_size)
    logs = tl.load(log_totals + own)
    weights = tl.exp(logs - tl.max(logs, 0))
    is_real = columns < head_size
    values = tl.load(parts + own[:, None] * head_size + columns[None, :], is_real[None, :], 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * head_size + columns, merged, is_real)
