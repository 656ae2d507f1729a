"""Keeps the running sequences' block tables on the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from triptych.memory.layout import CacheLayout
from triptych.runner.plan import AnySequence, Chunk
from triptych.runner.tensors import indices_on


class BlockTables:
    """The block tables of the last batch, from which the next batch's are made on the device.

    Only new blocks are sent, so a step costs the host no more when its contexts are long.
    """

    def __init__(self, layout: CacheLayout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        # [tables, sequences, blocks]: the table of blocks, and then one for each lane of a window.
        self._tables = torch.zeros(1 + layout.lanes, 1, 1, dtype=torch.long, device=device)
        # By a sequence's number: its index in the last batch, and how many blocks the device has.
        self._sent: dict[int, tuple[int, int]] = {}

    def forget(self) -> None:
        """Call this when a sequence's blocks have changed other than by growing."""
        self._sent = {}

    def update(self, chunks: list[Chunk[AnySequence]]) -> tuple[Tensor, Tensor | None]:
        """Return the block tables and any window tables, which the next call may overwrite.

        Outside its own blocks, a table holds arbitrary ones.
        """
        layout = self.layout
        sent: dict[int, tuple[int, int]] = {}
        earlier_indices: list[int] = []
        changes: list[tuple[int, int, int, int]] = []  # a table, a sequence, a column and its row
        for index, chunk in enumerate(chunks):
            sequence = chunk.sequence
            earlier_index, known = self._sent.get(sequence.number, (0, 0))
            needed = (chunk.end - 1) // layout.block_size + 1
            if needed > known:
                changes += [(0, index, at, sequence.block_table[at]) for at in range(known, needed)]
                if layout.lanes:
                    first = max(known, layout.window_blocks(chunk.start).start)
                    changes += [
                        (1 + lane, index, at, row)
                        for at in range(first, needed)
                        for lane, row in enumerate(sequence.window_table[at])
                    ]
            earlier_indices.append(earlier_index)
            sent[sequence.number] = index, needed

        width = max(needed for _, needed in sent.values())
        tables, self._sent = self._tables, {}  # an error below must leave no stale entry
        if earlier_indices != list(range(tables.shape[1])):
            tables = tables.index_select(1, indices_on(self.device, earlier_indices))
        if width != tables.shape[2]:
            tables = pad(tables, (0, width - tables.shape[2])).contiguous()
        if changes:
            *places, rows = indices_on(self.device, changes).unbind(dim=1)
            tables.index_put_(tuple(places), rows)
        self._tables, self._sent = tables, sent
        window_tables = tables.narrow(0, 1, layout.lanes) if layout.lanes else None
        return tables.select(0, 0), window_tables
