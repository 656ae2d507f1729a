"""Packs a step's chunks into the flat tensors that a runner takes."""

from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.engine.scheduler import Chunk


@dataclass(frozen=True)
class Batch:
    """Each sequence's new tokens, end to end. A slot is `block * block_size + offset`."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    slot_mapping: Tensor  # [tokens]: where each token's key and value go
    block_tables: Tensor  # [sequences, most blocks], padded with 0
    query_lengths: list[int]  # new tokens of each sequence
    context_lengths: list[int]  # all its tokens, the new ones included
    image_indices: Tensor  # the tokens that stand for images
    image_rows: Tensor  # their rows in the embedding pool
    logit_indices: Tensor  # the tokens to compute logits after


def pack(chunks: list[Chunk], block_size: int, device: torch.device) -> Batch:
    token_ids: list[int] = []
    positions: list[list[int]] = [[] for _ in chunks[0].sequence.prompt_positions]
    slots: list[int] = []
    image_indices: list[int] = []
    image_rows: list[int] = []
    logit_indices: list[int] = []
    for chunk in chunks:
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        # By position, not by token id: a model can sample the image token.
        images = slice(*(bisect_left(sequence.image_positions, edge) for edge in (start, end)))
        image_indices += [len(token_ids) + at - start for at in sequence.image_positions[images]]
        image_rows += sequence.image_rows[images]
        token_ids += sequence.transcript.token_ids[start:end]
        for axis, values in enumerate(positions):
            values += sequence.positions(axis, start, end)
        slots += [
            sequence.block_table[at // block_size] * block_size + at % block_size
            for at in range(start, end)
        ]
        if chunk.samples:
            logit_indices.append(len(token_ids) - 1)

    def tensor(values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    tables = [chunk.sequence.block_table for chunk in chunks]
    widest = max(map(len, tables))
    return Batch(
        token_ids=tensor(token_ids),
        positions=tensor(positions),
        slot_mapping=tensor(slots),
        block_tables=tensor([table + [0] * (widest - len(table)) for table in tables]),
        query_lengths=[chunk.end - chunk.start for chunk in chunks],
        context_lengths=[chunk.end for chunk in chunks],
        image_indices=tensor(image_indices),
        image_rows=tensor(image_rows),
        logit_indices=tensor(logit_indices),
    )
