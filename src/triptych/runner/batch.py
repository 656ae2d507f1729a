"""Packs a step's chunks into the flat tensors that a runner takes."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych.runner.plan import AnySequence, Chunk
from triptych.runner.tensors import indices_on


@dataclass(frozen=True)
class Batch:
    """The input of one forward step: each sequence's new tokens, end to end.

    A slot is a token's place in the KV pool: `block * block_size + offset`.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    slot_mapping: Tensor  # [tokens]: where each token's key and value go
    block_tables: Tensor  # [sequences, most blocks], padded with 0
    query_lengths: list[int]  # new tokens of each sequence
    context_lengths: list[int]  # all its tokens, the new ones included
    query_starts: Tensor  # [sequences + 1]: the running total of `query_lengths`, for kernels
    context_ends: Tensor  # `context_lengths`, likewise
    image_indices: Tensor  # the tokens that stand for images
    image_rows: Tensor  # their embedding rows
    logit_indices: Tensor  # the tokens to compute logits after

    @property
    def position_ids(self) -> Tensor:
        """The positions as transformers takes them: a batch of one, after any M-RoPE axes."""
        return self.positions[:, None].squeeze(0)


def pack(chunks: list[Chunk[AnySequence]], block_size: int, device: torch.device) -> Batch:
    query_lengths = [chunk.end - chunk.start for chunk in chunks]
    query_starts = [0, *accumulate(query_lengths)]
    context_lengths = [chunk.end for chunk in chunks]
    image_indices, image_rows = _image_tokens(chunks, query_starts)
    logit_indices = [query_starts[at + 1] - 1 for at, chunk in enumerate(chunks) if chunk.samples]
    tensor = partial(indices_on, device)
    return Batch(
        token_ids=tensor(_token_ids(chunks)),
        positions=tensor(_positions(chunks)),
        slot_mapping=tensor(_slots(chunks, block_size)),
        block_tables=tensor(_padded_block_tables(chunks)),
        query_lengths=query_lengths,
        context_lengths=context_lengths,
        query_starts=tensor(query_starts),
        context_ends=tensor(context_lengths),
        image_indices=tensor(image_indices),
        image_rows=tensor(image_rows),
        logit_indices=tensor(logit_indices),
    )


def _token_ids(chunks: list[Chunk[AnySequence]]) -> list[int]:
    token_ids: list[int] = []
    for chunk in chunks:
        token_ids += chunk.sequence.transcript.token_ids[chunk.start : chunk.end]
    return token_ids


def _positions(chunks: list[Chunk[AnySequence]]) -> list[list[int]]:
    positions: list[list[int]] = [[] for _ in chunks[0].sequence.prompt_positions]
    for axis, along_axis in enumerate(positions):
        for chunk in chunks:
            along_axis += chunk.sequence.positions(axis, chunk.start, chunk.end)
    return positions


def _slots(chunks: list[Chunk[AnySequence]], block_size: int) -> list[int]:
    return [
        chunk.sequence.block_table[at // block_size] * block_size + at % block_size
        for chunk in chunks
        for at in range(chunk.start, chunk.end)
    ]


def _image_tokens(
    chunks: list[Chunk[AnySequence]], query_starts: list[int]
) -> tuple[list[int], list[int]]:
    """Return where the image tokens lie in the batch, and the embedding row of each.

    They are found by position, not by token id, because a model can sample the image token.
    """
    indices: list[int] = []
    embedding_rows: list[int] = []
    for chunk, query_start in zip(chunks, query_starts, strict=False):
        positions = chunk.sequence.image_positions
        if positions and chunk.start <= positions[-1]:
            inside = slice(bisect_left(positions, chunk.start), bisect_left(positions, chunk.end))
            shift = query_start - chunk.start
            indices += [position + shift for position in positions[inside]]
            embedding_rows += chunk.sequence.image_rows[inside]
    return indices, embedding_rows


def _padded_block_tables(chunks: list[Chunk[AnySequence]]) -> NDArray[np.int64]:
    tables = [chunk.sequence.block_table for chunk in chunks]
    widths = np.fromiter(map(len, tables), np.int64)
    is_used = np.arange(widths.max()) < widths[:, None]
    padded = np.zeros(is_used.shape, np.int64)
    padded[is_used] = np.fromiter(chain.from_iterable(tables), np.int64)
    return padded
