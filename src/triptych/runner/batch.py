"""Packs a step's chunks into the flat tensors that a runner takes."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from triptych.models.weights.lora import LoraAdapter
from triptych.runner.block_tables import BlockTables
from triptych.runner.plan import AnySequence, Chunk, SequenceData
from triptych.runner.tensors import indices_on


@dataclass(frozen=True)
class Batch:
    """The input of one forward step: each sequence's new tokens, end to end.

    A slot is a token's place in the KV pool: `block * block_size + offset`.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    slot_mapping: Tensor  # [tokens]: where each token's key and value go
    block_tables: Tensor  # [sequences, most blocks]
    query_lengths: list[int]  # new tokens of each sequence
    context_lengths: list[int]  # all its tokens, the new ones included
    query_starts: Tensor  # [sequences + 1]: the running total of `query_lengths`, for kernels
    context_ends: Tensor  # `context_lengths`, likewise
    image_indices: Tensor  # the tokens that stand for images
    image_rows: Tensor  # their embedding rows
    logit_indices: Tensor  # the tokens to compute logits after: to sample, and then for readers
    window_tables: Tensor | None = None  # [lanes, sequences, most blocks]
    # [tokens]: the index of the last token that each sees in a bidirectional layer.
    horizons: Tensor | None = None
    state_rows: Tensor | None = None  # [sequences, rows of a state]
    blank_state_rows: Tensor | None = None  # those of the sequences that begin in this step
    # Up to the last sequence with a draft, how many there are. All of their tokens give logits.
    drafting: int = 0
    # The tokens that each adapter is for. Any others are the base model's.
    adapters: dict[LoraAdapter, list[int]] = field(default_factory=dict)

    @property
    def position_ids(self) -> Tensor:
        """The positions as transformers takes them: a batch of one, after any M-RoPE axes."""
        return self.positions[:, None].squeeze(0)

    def token_by_token(self) -> "Batch":
        """The same step, with each token as a sequence. A recurrent layer could not run it.

        A layer stores all of a step's keys before it attends, so each still sees those before it.
        """
        device, tokens = self.token_ids.device, len(self.token_ids)
        lengths = zip(self.query_lengths, self.context_lengths, strict=True)
        ends = [end - back for new, end in lengths for back in reversed(range(new))]
        sequences = [index for index, new in enumerate(self.query_lengths) for _ in range(new)]
        context_ends, owners = indices_on(device, [ends, sequences]).unbind()
        windows = self.window_tables
        return replace(
            self,
            block_tables=self.block_tables.index_select(0, owners),
            window_tables=None if windows is None else windows.index_select(1, owners),
            query_lengths=[1] * tokens,
            context_lengths=ends,
            query_starts=torch.arange(tokens + 1, device=device),
            context_ends=context_ends,
            drafting=0,
        )


class DrawnTokens(NamedTuple):
    """The tokens that the step before is drawing, which the host has not seen yet."""

    token_ids: Tensor
    index_of: dict[SequenceData, int]


def pack(
    chunks: list[Chunk[AnySequence]], tables: BlockTables, drawn: DrawnTokens | None = None
) -> Batch:
    query_lengths = [chunk.end - chunk.start for chunk in chunks]
    query_starts = [0, *accumulate(query_lengths)]
    context_lengths = [chunk.end for chunk in chunks]
    image_indices, image_rows = _image_tokens(chunks, query_starts)
    logit_indices = [query_starts[at + 1] - 1 for at, chunk in enumerate(chunks) if chunk.samples]
    drafting = max((count for count, chunk in enumerate(chunks, 1) if chunk.draft), default=0)
    logit_indices[:drafting] = range(query_starts[drafting])
    for chunk, end in zip(chunks, query_starts[1:], strict=True):
        if chunk.sequence.reader:
            logit_indices += range(end - chunk.read_tokens, end)
    tensor = partial(indices_on, tables.device)
    token_ids = tensor(_token_ids(chunks, drawn.index_of if drawn else {}))
    if drawn and drawn.index_of:
        from_device = drawn.token_ids.index_select(0, (-1 - token_ids).clamp(min=0))
        token_ids = token_ids.where(token_ids >= 0, from_device)
    layout = tables.layout
    block_tables, window_tables = tables.update(chunks)
    horizons = _horizons(chunks) if layout.bidirectional_tokens and image_indices else None
    with_states = chunks if layout.state_rows else []
    state_rows = [chunk.sequence.state_rows for chunk in with_states]
    blank_rows = [row for each in with_states if not each.start for row in each.sequence.state_rows]
    return Batch(
        token_ids=token_ids,
        positions=tensor(_positions(chunks)),
        slot_mapping=tensor(_slots(chunks, layout.block_size)),
        block_tables=block_tables,
        query_lengths=query_lengths,
        context_lengths=context_lengths,
        query_starts=tensor(query_starts),
        context_ends=tensor(context_lengths),
        image_indices=tensor(image_indices),
        image_rows=tensor(image_rows),
        logit_indices=tensor(logit_indices),
        window_tables=window_tables,
        horizons=tensor(horizons) if horizons else None,
        state_rows=tensor(state_rows) if state_rows else None,
        blank_state_rows=tensor(blank_rows) if blank_rows else None,
        drafting=drafting,
        adapters=_adapted_tokens(chunks, query_starts),
    )


def _adapted_tokens(
    chunks: list[Chunk[AnySequence]], query_starts: list[int]
) -> dict[LoraAdapter, list[int]]:
    tokens: dict[LoraAdapter, list[int]] = {}
    for at, chunk in enumerate(chunks):
        if adapter := chunk.sequence.adapter:
            tokens.setdefault(adapter, []).extend(range(query_starts[at], query_starts[at + 1]))
    return tokens


def _token_ids(chunks: list[Chunk[AnySequence]], drawn_at: dict[SequenceData, int]) -> list[int]:
    """A token that is still being drawn is given as -1 - its index among those."""
    token_ids: list[int] = []
    for chunk in chunks:
        if chunk.sequence in drawn_at:
            token_ids.append(-1 - drawn_at[chunk.sequence])
        else:
            known = chunk.sequence.transcript.token_ids[chunk.start : chunk.end - len(chunk.draft)]
            token_ids += (*known, *chunk.draft)
    return token_ids


def _positions(chunks: list[Chunk[AnySequence]]) -> list[list[int]]:
    axes = len(chunks[0].sequence.prompt_positions)
    # The answers come first, and their positions are the same along every axis.
    of_answers = []
    for chunk in chunks:
        sequence = chunk.sequence
        if chunk.end - chunk.start > 1 or chunk.start < sequence.transcript.prompt_length:
            break
        of_answers.append(chunk.start + sequence.rope_delta)
    positions = [list(of_answers) for _ in range(axes)]
    for chunk in chunks[len(of_answers) :]:
        for axis, along_axis in enumerate(positions):
            along_axis += chunk.sequence.positions(axis, chunk.start, chunk.end)
    return positions


def _slots(chunks: list[Chunk[AnySequence]], block_size: int) -> list[int]:
    return [
        chunk.sequence.block_table[at // block_size] * block_size + at % block_size
        for chunk in chunks
        for at in range(chunk.start, chunk.end)
    ]


def _horizons(chunks: list[Chunk[AnySequence]]) -> list[int]:
    """A token of an image sees to the image's end, and any other token sees up to itself."""
    horizons: list[int] = []
    for chunk in chunks:
        own = list(range(chunk.start, chunk.end))
        for image in chunk.sequence.image_spans:
            inside = range(max(image.start, chunk.start), min(image.stop, chunk.end))
            for at in inside:
                own[at - chunk.start] = inside[-1]
        horizons += own
    return horizons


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
