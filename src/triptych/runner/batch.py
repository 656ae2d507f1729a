"""Packs a step's chunks into the flat tensors that a runner takes."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from triptych.runner.plan import AnySequence, Chunk
from triptych.runner.tensors import indices_on


@dataclass(frozen=True)
class Batch:
    """Each sequence's new tokens, end to end. A slot is `block * block_size + offset`."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    slot_mapping: Tensor  # [tokens]: where each token's key and value go
    block_tables: Tensor  # [sequences, most blocks], padded with 0
    query_lengths: list[int]  # new tokens of each sequence
    context_lengths: list[int]  # all its tokens, the new ones included
    query_starts: Tensor  # [sequences + 1]: the running total of `query_lengths`, for kernels
    context_ends: Tensor  # `context_lengths`, likewise
    image_indices: Tensor  # the tokens that stand for images
    image_rows: Tensor  # their rows in the embedding pool
    logit_indices: Tensor  # the tokens to compute logits after

    @property
    def position_ids(self) -> Tensor:
        """As transformers takes them: a batch of one, behind M-RoPE's axes if there are any."""
        return self.positions[:, None].squeeze(0)


def pack(chunks: list[Chunk[AnySequence]], block_size: int, device: torch.device) -> Batch:
    token_ids: list[int] = []
    positions: list[list[int]] = [[] for _ in chunks[0].sequence.prompt_positions]
    slots: list[int] = []
    image_indices: list[int] = []
    image_rows: list[int] = []
    logit_indices: list[int] = []
    for chunk in chunks:
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        # By position, not by token id: a model can sample the image token.
        if (places := sequence.image_positions) and start <= places[-1]:
            images = slice(bisect_left(places, start), bisect_left(places, end))
            image_indices += [len(token_ids) + at - start for at in places[images]]
            image_rows += sequence.image_rows[images]
        token_ids += sequence.transcript.token_ids[start:end]
        for axis, values in enumerate(positions):
            values += sequence.positions(axis, start, end)
        for at in range(start, end):
            slots.append(sequence.block_table[at // block_size] * block_size + at % block_size)
        if chunk.samples:
            logit_indices.append(len(token_ids) - 1)

    tensor = partial(indices_on, device)
    tables = [chunk.sequence.block_table for chunk in chunks]
    widths = np.fromiter(map(len, tables), np.int64)
    is_used = np.arange(widths.max()) < widths[:, None]
    padded_tables = np.zeros(is_used.shape, np.int64)
    padded_tables[is_used] = np.fromiter(chain.from_iterable(tables), np.int64)
    query_lengths = [chunk.end - chunk.start for chunk in chunks]
    context_lengths = [chunk.end for chunk in chunks]
    return Batch(
        token_ids=tensor(token_ids),
        positions=tensor(positions),
        slot_mapping=tensor(slots),
        block_tables=tensor(padded_tables),
        query_lengths=query_lengths,
        context_lengths=context_lengths,
        query_starts=tensor([0, *accumulate(query_lengths)]),
        context_ends=tensor(context_lengths),
        image_indices=tensor(image_indices),
        image_rows=tensor(image_rows),
        logit_indices=tensor(logit_indices),
    )
