"""Finds the KV blocks that an earlier sequence has already computed."""

from collections.abc import Sequence

from triptych.memory.allocator import Allocator
from triptych.protocol.block_keys import BlockKeys


def find_prefix(blocks: Allocator, keys: BlockKeys, token_ids: Sequence[int]) -> list[int]:
    """Return the cached blocks that a sequence begins with.

    They never cover its last token, which must run to give logits.
    """
    found = []
    for key in keys.of(token_ids, len(token_ids) - 1):
        if not (cached := blocks.find(key)):
            break
        found += cached
    return found
