"""Attention over the paged KV pool, in plain torch."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from triptych.runner.batch import Batch

SHORT_CONTEXT = 256  # contexts up to this long are padded together whatever their lengths
MAX_GROUP_TOKENS = 65536  # bounds the copy of keys and values that one call makes


def block_shape(text_config: Any, block_size: int) -> tuple[int, ...]:
    """Return a KV block's shape: `[layers, block size, key and value, KV heads, head size]`.

    All layers of a block lie together, so that a block moves as one run of bytes.
    """
    head_size = getattr(text_config, "head_dim", None) or (
        text_config.hidden_size // text_config.num_attention_heads
    )
    return text_config.num_hidden_layers, block_size, 2, text_config.num_key_value_heads, head_size


@dataclass
class AttentionGroup:
    """Sequences with equally many new tokens, which attend in one call."""

    queries: Tensor  # [sequences * new tokens]: indices into the batch
    entries: Tensor  # [sequences * context]: indices into the first layer's entries
    distances: Tensor  # [sequences, 1, new tokens, context]: how far back each key lies
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by sliding window

    def attend(self, query: Tensor, entries: Tensor, scale: float, window: int | None) -> Tensor:
        sequences, _, new, context = self.distances.shape
        _, heads, size = query.shape
        gathered = entries.index_select(0, self.entries).view(sequences, context, 2, -1, size)
        keys, values = gathered.permute(2, 0, 3, 1, 4).unbind()
        kv_heads = keys.shape[1]
        mask = self._mask(window, query.dtype)
        if new == 1:
            # The heads that share a key become that key's queries, so nothing is repeated.
            folded = query.reshape(sequences, kv_heads, -1, size)
            output = scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
            return output.reshape(query.shape)
        keys, values = (each.repeat_interleave(heads // kv_heads, dim=1) for each in (keys, values))
        by_head = query.reshape(sequences, new, heads, size).transpose(1, 2)
        output = scaled_dot_product_attention(by_head, keys, values, mask, scale=scale)
        return output.transpose(1, 2).reshape(query.shape)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Build the causal mask. `is_causal` would align a later chunk with the first keys."""
        if window not in self.masks:
            is_masked = self.distances < 0
            if window:
                is_masked |= self.distances >= window
            self.masks[window] = torch.where(is_masked, -torch.inf, 0.0).to(dtype)
        return self.masks[window]


class PagedAttention:
    """One step's view of the pool. The indices are worked out once, for all layers."""

    def __init__(self, cache: Tensor, batch: Batch) -> None:
        _, self._layers, self._block_size = cache.shape[:3]
        self._entries = cache.flatten(0, 2)  # an entry is one token's key and value in one layer
        slots = batch.slot_mapping
        self._new_entries = self._entry(slots // self._block_size, slots % self._block_size)
        starts = [0, *accumulate(batch.query_lengths)]
        self._groups = [self._group(batch, members, starts) for members in _group_by_length(batch)]

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Store the new keys and values, then attend. Tensors are `[tokens, heads, head size]`."""
        entries = self._entries[layer * self._block_size :]
        entries.index_copy_(0, self._new_entries, torch.stack((key, value), dim=1))
        if len(self._groups) == 1:  # the usual case, where the queries are in order already
            return self._groups[0].attend(query, entries, scale, window)
        output = torch.empty_like(query)
        for group in self._groups:
            output[group.queries] = group.attend(query[group.queries], entries, scale, window)
        return output

    def _entry(self, blocks: Tensor, offsets: Tensor) -> Tensor:
        return blocks * (self._layers * self._block_size) + offsets

    def _group(self, batch: Batch, members: list[int], starts: list[int]) -> AttentionGroup:
        device = batch.token_ids.device
        lengths = [batch.context_lengths[member] for member in members]
        ends = torch.tensor(lengths, device=device)[:, None]
        new = torch.arange(batch.query_lengths[members[0]], device=device)
        context = torch.arange(max(lengths), device=device)
        # Padding repeats the sequence's own last token. Any other slot might hold NaN, which
        # gets through a mask.
        padded = torch.minimum(context, ends - 1)
        blocks = batch.block_tables[members].gather(1, padded // self._block_size)
        first = torch.tensor([starts[member] for member in members], device=device)[:, None]
        return AttentionGroup(
            queries=(first + new).flatten(),
            entries=self._entry(blocks, padded % self._block_size).flatten(),
            distances=(ends - len(new) + new).int()[:, None, :, None] - context.int(),
        )


def _group_by_length(batch: Batch) -> list[list[int]]:
    """AttentionGroup the sequences so that padding at most doubles a long context."""
    buckets: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for member, context in enumerate(batch.context_lengths):
        padded = max(SHORT_CONTEXT, 1 << (context - 1).bit_length())
        buckets[batch.query_lengths[member], padded].append(member)
    groups = []
    for (_, padded), members in buckets.items():
        size = max(1, MAX_GROUP_TOKENS // padded)
        groups += [members[at : at + size] for at in range(0, len(members), size)]
    return groups
