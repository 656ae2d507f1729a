"""Paged attention for a whole batch in one Triton launch, or two for a small batch of answers.

It takes what torch's own attention cannot: any block size, any head size, float32, and images whose
tokens see each other.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych.runner.batch import Batch

DECODE_QUERIES, PROMPT_QUERIES = 16, 64  # queries in one program
USUAL_HEAD_SIZE = 128
# Hopper has this much for a program, which lets it take 64 queries of any head size. With fewer,
# its products could not use `wgmma`.
AMPLE_SHARED_BYTES = 227 * 1024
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
        self, layer: int, query: Tensor, entries: Tensor | None, scale: float, window: int | None
    ) -> Tensor:
        cache = self._cache.select(1, layer)
        if entries is not None:
            cache.index_put_(self._slots, entries)
        return self._attend(query, entries, cache, scale, window)

    def _attend(
        self, query: Tensor, entries: Tensor | None, cache: Tensor, scale: float, window: int | None
    ) -> Tensor:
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
    sequences = len(batch.query_lengths)
    only_answers = tokens == sequences
    padded_size = max(SMALLEST_TILE, triton.next_power_of_2(head_size))
    tiles = _tile_options(query, padded_size, only_answers)
    # Each sequence's queries begin a new tile, so it wastes at most one.
    programs = tokens * group // tiles["query_count"] + sequences
    if only_answers:
        programs = sequences * triton.cdiv(group, tiles["query_count"])
    splits = _count_splits(programs * kv_heads, query.device) if only_answers else 1
    # Each split's own output, and the logarithm of its total weight.
    parts, log_totals = output, output
    if splits > 1:
        parts = query.new_empty(tokens, heads, splits, head_size, dtype=torch.float32)
        log_totals = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    _attend[programs, kv_heads * splits](
        parts,
        log_totals,
        query,
        cache,
        batch.block_tables,
        batch.query_starts,
        batch.context_ends,
        batch.horizons,
        batch.block_tables.stride(0),
        sequences,
        scale,
        only_answers=only_answers,
        window=window,
        block_stride=cache.stride(0),
        block_size=block_size,
        kv_heads=kv_heads,
        group=group,
        head_size=head_size,
        padded_size=padded_size,
        splits=splits,
        shortest_split=SHORTEST_SPLIT,
        **tiles,
    )
    if splits > 1:
        _merge[tokens * heads,](
            output, parts, log_totals, splits=splits, head_size=head_size, padded_size=padded_size
        )
    return output


def _tile_options(query: Tensor, head_size: int, only_answers: bool) -> dict[str, int]:
    """How many queries and keys a program takes at a time: what fits in shared memory."""
    shrink = triton.cdiv(head_size, USUAL_HEAD_SIZE)
    has_room = _gpu(query.device).shared_memory_per_block_optin >= AMPLE_SHARED_BYTES
    if shrink > 1 and has_room and query.itemsize == 2 and not only_answers:
        # Twice the warps, for their registers. Even so, a head of 512 spills a few.
        tile = {"query_count": PROMPT_QUERIES, "key_count": max(SMALLEST_TILE, 64 // shrink)}
        return tile | {"num_warps": 8, "num_stages": 2}
    queries = DECODE_QUERIES if only_answers else PROMPT_QUERIES
    return {
        "query_count": max(SMALLEST_TILE, queries // shrink),
        "key_count": max(SMALLEST_TILE, 128 // query.itemsize // shrink),
    }


def _count_splits(programs: int, device: torch.device) -> int:
    """How many programs share each answer's context, so that a small batch fills the GPU.

    It does not depend on the contexts' lengths, which a CUDA graph would fix.
    """
    wanted = triton.cdiv(PROGRAMS_PER_PROCESSOR * _gpu(device).multi_processor_count, programs)
    return int(min(triton.next_power_of_2(wanted), MOST_SPLITS))


@functools.cache
def _gpu(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


# Or a batch whose sizes or addresses divide otherwise would wait for another compilation.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["table_stride", "sequences"],
    do_not_specialize_on_alignment=["block_tables", "query_starts", "context_ends"],
)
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
    sequences: tl.tensor,
    scale: tl.tensor,
    only_answers: tl.constexpr,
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
    tile, kv_head, split = tl.program_id(0), tl.program_id(1) // splits, tl.program_id(1) % splits
    if only_answers:
        tiles_of_each = (group + query_count - 1) // query_count
        sequence, first = tile // tiles_of_each, tile % tiles_of_each * query_count
    else:
        sequence, first = _find_tile(tile, query_starts, sequences, group, query_count)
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
def _find_tile(
    tile: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    group: tl.constexpr,
    query_count: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Bisect for the sequence that a tile is of. Return that, and the tile's first query in it."""
    low, high, first_tile = 0, sequences, 0
    while high - low > 1:
        middle = (low + high) // 2
        begins = tl.load(query_starts + middle).to(tl.int32) * group // query_count + middle
        if begins <= tile:
            low, first_tile = middle, begins
        else:
            high = middle
    return low, (tile - first_tile) * query_count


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
