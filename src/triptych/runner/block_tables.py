"""Keeps the running sequences' block tables on the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from triptych.runner.plan import AnySequence, Chunk, SequenceData
from triptych.runner.tensors import indices_on


class BlockTables:
    """The block tables of the last batch, from which the next batch's are made on the device.

    Only new blocks are sent, so a step costs the host no more when its contexts are long.
    """

    def __init__(self, block_size: int, device: torch.device) -> None:
        self.block_size = block_size
        self.device = device
        self._tables = torch.zeros(1, 1, dtype=torch.long, device=device)
        # Each sequence's index in the last batch, and how many of its blocks the device has.
        self._sent: dict[SequenceData, tuple[int, int]] = {}

    def forget(self) -> None:
        """Call this when a sequence's blocks have changed other than by growing."""
        self._sent = {}

    def update(self, chunks: list[Chunk[AnySequence]]) -> Tensor:
        """Return `[chunks, most blocks]`, which the next call may overwrite.

        Past its own blocks, a table holds arbitrary ones.
        """
        sent: dict[SequenceData, tuple[int, int]] = {}
        earlier_indices: list[int] = []
        batch_indices: list[int] = []
        columns: list[int] = []
        blocks: list[int] = []
        for index, chunk in enumerate(chunks):
            earlier_index, known = self._sent.get(chunk.sequence, (0, 0))
            needed = (chunk.end - 1) // self.block_size + 1
            if needed > known:
                batch_indices += [index] * (needed - known)
                columns += range(known, needed)
                blocks += chunk.sequence.block_table[known:needed]
            earlier_indices.append(earlier_index)
            sent[chunk.sequence] = index, needed

        width = max(needed for _, needed in sent.values())
        tables, self._sent = self._tables, {}  # an error below must leave no stale entry
        if earlier_indices != list(range(len(tables))):
            tables = tables.index_select(0, indices_on(self.device, earlier_indices))
        if width != tables.shape[1]:
            tables = pad(tables, (0, width - tables.shape[1])).contiguous()
        if blocks:
            changes = indices_on(self.device, [batch_indices, columns, blocks]).unbind()
            tables.index_put_(changes[:2], changes[2])
        self._tables, self._sent = tables, sent
        return tables
