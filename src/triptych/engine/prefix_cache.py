"""Finds the KV blocks that an earlier sequence has already computed."""

from collections.abc import Sequence

from triptych.memory.allocator import Allocator
from triptych.protocol.block_keys import BlockKeys


def find_prefix(blocks: Allocator, keys: BlockKeys, token_ids: Sequence[int]) -> list[int]:
    """The cached blocks that a sequence begins with. Its last token must run, to give logits."""
    found = []
    for key in keys.of(token_ids, len(token_ids) - 1):
        if not (rows := blocks.find(key)):
            break
        found += rows
    return found
