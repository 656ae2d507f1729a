"""Keeps on the device the tokens that each penalised sequence has had, and how often."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from triptych.runner.sampling.transcript import Transcript
from triptych.runner.tensors import indices_on


@dataclass
class SlotContents:
    """The host's record of what one slot of the table holds."""

    slot: int
    tokens_read: int = 0
    columns: dict[int, int] = field(default_factory=dict)  # by token id
    answer_counts: Counter[int] = field(default_factory=Counter)


class TokenCounts:
    """A table with a slot for each live transcript, and in it a column for each distinct token.

    A step sends only its new tokens, so it costs the host no more when its answers are long.
    """

    def __init__(self) -> None:
        self._table: Tensor | None = None  # [slots, columns, token id and count]
        self._contents: WeakKeyDictionary[Transcript, SlotContents] = WeakKeyDictionary()

    def update(self, transcripts: list[Transcript], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return each transcript's distinct token ids, and how often its answer has each.

        Both are `[transcripts, most distinct tokens]`, padded with copies of their first column.
        """
        # An error below must leave no record of what the device never got.
        known, self._contents = self._contents, WeakKeyDictionary()
        if newcomers := [each for each in transcripts if each not in known]:
            taken = {contents.slot for contents in known.values()}
            free_slots = (slot for slot in count() if slot not in taken)
            known.update({each: SlotContents(next(free_slots)) for each in newcomers})
        contents = [known[each] for each in transcripts]
        changes = [
            change
            for transcript, own in zip(transcripts, contents, strict=True)
            for change in _read_new_tokens(transcript, own)
        ]
        slots = [each.slot for each in contents]
        widths = [len(each.columns) for each in contents]
        table = self._table = self._grown(max(slots) + 1, max(widths), device)
        if changes:
            places, values = indices_on(device, changes).chunk(2, dim=1)
            table.index_put_(places.unbind(dim=1), values)
        self._contents = known

        own_slots, own_widths = indices_on(device, [slots, widths]).unsqueeze(2).unbind()
        columns = torch.arange(max(widths), device=device)
        token_ids, counts = table[own_slots, columns.where(columns < own_widths, 0)].unbind(dim=2)
        return token_ids, counts

    def _grown(self, slots: int, columns: int, device: torch.device) -> Tensor:
        table = self._table
        if table is None:
            return torch.zeros(slots, 2 * columns, 2, dtype=torch.long, device=device)
        more_slots = slots if slots > table.shape[0] else 0
        more_columns = columns if columns > table.shape[1] else 0
        if more_slots or more_columns:
            return pad(table, (0, 0, 0, more_columns, 0, more_slots))
        return table


def _read_new_tokens(transcript: Transcript, contents: SlotContents) -> list[tuple[int, ...]]:
    """Bring the record up to date. Returns each change as a slot, column, token id and count."""
    token_ids, start = transcript.token_ids, contents.tokens_read
    for token_id in token_ids[max(start, transcript.prompt_length) :]:
        contents.answer_counts[token_id] += 1
    contents.tokens_read = len(token_ids)
    columns, counts = contents.columns, contents.answer_counts
    return [
        (contents.slot, columns.setdefault(each, len(columns)), each, counts.get(each, 0))
        for each in set(token_ids[start:])
    ]
