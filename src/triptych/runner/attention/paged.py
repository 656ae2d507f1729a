"""Attention over the paged KV pool, in plain torch."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from triptych.runner.batch import Batch

SHORT_CONTEXT = 256  # contexts up to this long are padded together whatever their lengths
MAX_GROUP_TOKENS = 65536  # bounds the copy of keys and values that one call makes


@dataclass
class AttentionGroup:
    """Sequences with equally many new tokens, which attend in one call."""

    queries: Tensor  # [sequences * new tokens]: indices into the batch
    entries: Tensor  # [sequences * context]: indices into the first layer's entries
    # `is_causal` would align a later chunk with the first keys.
    mask: Tensor  # [sequences, 1, new tokens, context]

    def attend(self, query: Tensor, entries: Tensor, scale: float) -> Tensor:
        sequences, _, new, context = self.mask.shape
        _, heads, size = query.shape
        gathered = entries.index_select(0, self.entries).view(sequences, context, 2, -1, size)
        keys, values = gathered.permute(2, 0, 3, 1, 4).unbind()
        kv_heads = keys.shape[1]
        mask = self.mask
        if new == 1:
            # The heads that share a key become that key's queries, so nothing is repeated.
            folded = query.reshape(sequences, kv_heads, -1, size)
            output = scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
            return output.reshape(query.shape)
        keys, values = (each.repeat_interleave(heads // kv_heads, dim=1) for each in (keys, values))
        by_head = query.reshape(sequences, new, heads, size).transpose(1, 2)
        output = scaled_dot_product_attention(by_head, keys, values, mask, scale=scale)
        return output.transpose(1, 2).reshape(query.shape)


class PagedAttention:
    """One step's view of the pool. The indices are worked out once, for all layers."""

    def __init__(self, cache: Tensor, batch: Batch) -> None:
        self._batch = batch
        self._block_size = cache.shape[2]
        # An entry is one token's key and value in one layer. A block may end in padding.
        entry_shape, entry_stride = cache.shape[3:], cache.stride(2)
        self._entries_per_block = cache.stride(0) // entry_stride
        entry_count = len(cache) * self._entries_per_block
        self._entries = cache.as_strided((entry_count, *entry_shape), cache.stride()[2:])
        slots = batch.slot_mapping
        self._new_entries = self._entry(slots // self._block_size, slots % self._block_size)
        self._query_starts = [0, *accumulate(batch.query_lengths)]
        self._groups: dict[int | None, list[AttentionGroup]] = {}  # by sliding window

    def __call__(
        self, layer: int, query: Tensor, entries: Tensor | None, scale: float, window: int | None
    ) -> Tensor:
        stored = self._entries[layer * self._block_size :]
        if entries is not None:
            stored.index_copy_(0, self._new_entries, entries)
        if window not in self._groups:
            self._groups[window] = self._make_groups(window)
        groups = self._groups[window]
        if len(groups) == 1:  # the usual case, where the queries are in order already
            return groups[0].attend(query, stored, scale)
        output = torch.empty_like(query)
        for group in groups:
            output[group.queries] = group.attend(query[group.queries], stored, scale)
        return output

    def _entry(self, blocks: Tensor, offsets: Tensor) -> Tensor:
        return blocks * self._entries_per_block + offsets

    def _make_groups(self, window: int | None) -> list[AttentionGroup]:
        batch = self._batch
        # What lies before the window is never read: its blocks may belong to others by now.
        seen_lengths = [
            min(context, window + new - 1) if window else context
            for new, context in zip(batch.query_lengths, batch.context_lengths, strict=True)
        ]
        return [
            self._group(members, [seen_lengths[member] for member in members], window)
            for members in _group_by_length(batch.query_lengths, seen_lengths)
        ]

    def _group(
        self, members: list[int], seen_lengths: list[int], window: int | None
    ) -> AttentionGroup:
        batch = self._batch
        device = batch.token_ids.device

        def column(values: list[int]) -> Tensor:
            return torch.tensor(values, device=device)[:, None]

        ends = column([batch.context_lengths[member] for member in members])
        new = torch.arange(batch.query_lengths[members[0]], device=device)
        queries = column([self._query_starts[member] for member in members]) + new
        query_at = ends - len(new) + new
        key_at = ends - column(seen_lengths) + torch.arange(max(seen_lengths), device=device)
        horizons = query_at if batch.horizons is None else batch.horizons[queries]
        is_masked = key_at[:, None, :] > horizons[:, :, None]
        if window:
            is_masked |= key_at[:, None, :] <= (query_at - window)[:, :, None]
        # Padding repeats the sequence's own last token. Any other slot might hold NaN, which
        # gets through a mask.
        padded = torch.minimum(key_at, ends - 1)
        blocks = batch.block_tables[members].gather(1, padded // self._block_size)
        return AttentionGroup(
            queries=queries.flatten(),
            entries=self._entry(blocks, padded % self._block_size).flatten(),
            mask=torch.where(is_masked, -torch.inf, 0.0).to(self._entries.dtype)[:, None],
        )


def _group_by_length(query_lengths: list[int], context_lengths: list[int]) -> list[list[int]]:
    """Group the sequences so that padding at most doubles a long context."""
    buckets: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for member, context in enumerate(context_lengths):
        padded = max(SHORT_CONTEXT, 1 << (context - 1).bit_length())
        buckets[query_lengths[member], padded].append(member)
    groups = []
    for (_, padded), members in buckets.items():
        size = max(1, MAX_GROUP_TOKENS // padded)
        groups += [members[at : at + size] for at in range(0, len(members), size)]
    return groups
