"""Finds what an earlier sequence has already computed.

A block's key names all that comes before its end. The window block with the same tokens, and the
recurrent state at that end, are cached under variants of that key.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from triptych.memory.allocator import Allocator
from triptych.memory.layout import CacheLayout
from triptych.protocol.block_keys import BlockKeys


@dataclass(frozen=True)
class CachedPrefix:
    """The cached rows from which a sequence can go on after `tokens`."""

    tokens: int = 0
    blocks: list[int] = field(default_factory=list)
    window_table: dict[int, list[int]] = field(default_factory=dict)
    snapshot: list[int] = field(default_factory=list)
    # How far its tokens match an earlier sequence's. No state may have been saved that far.
    matched_tokens: int = 0

    @property
    def rows(self) -> list[int]:
        window_rows = [row for lanes in self.window_table.values() for row in lanes]
        return [*self.blocks, *window_rows, *self.snapshot]


def window_key(block_key: bytes) -> bytes:
    return b"window " + block_key


def snapshot_key(block_key: bytes) -> bytes:
    return b"state " + block_key


def find_blocks(rows: Allocator, keys: BlockKeys, token_ids: Sequence[int]) -> list[int]:
    """Return the cached blocks that a sequence begins with.

    They never cover its last token, which must run to give logits.
    """
    found = []
    for key in keys.of(token_ids, len(token_ids) - 1):
        if not (cached := rows.find(key)):
            break
        found += cached
    return found


def find_prefix(
    rows: Allocator, layout: CacheLayout, keys: BlockKeys, token_ids: Sequence[int]
) -> CachedPrefix:
    """Return the longest prefix for which every group of layers has what it needs."""
    blocks = find_blocks(rows, keys, token_ids)
    matched_tokens = len(blocks) * layout.block_size
    if layout.has_only_blocks:
        return CachedPrefix(matched_tokens, blocks, matched_tokens=matched_tokens)
    chain = list(keys.of(token_ids, matched_tokens))
    count = len(blocks)
    while count:
        tokens = count * layout.block_size
        snapshot = rows.find(snapshot_key(chain[count - 1])) or []
        window = {at: rows.find(window_key(chain[at])) or [] for at in layout.window_blocks(tokens)}
        gaps = [at for at, lanes in window.items() if not lanes]
        if gaps:
            count = gaps[0]  # any longer prefix needs that window block too
        elif len(snapshot) < layout.state_rows:
            count -= 1
        else:
            return CachedPrefix(tokens, blocks[:count], window, snapshot, matched_tokens)
    return CachedPrefix(matched_tokens=matched_tokens)
