"""What a request's options do to the scores of particular tokens, for a whole batch at once."""

from array import array

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from triptych.errors import TriptychError
from triptych.runner.sampling.token_counts import TokenCounts
from triptych.runner.sampling.transcript import Transcript
from triptych.runner.tensors import array_on, indices_on, values_on
from triptych.structured_output.grammar import allowed_bitmasks

# Some of a batch's transcripts, each with its batch index.
IndexedTranscripts = list[tuple[int, Transcript]]


def penalise(scores: Tensor, transcripts: list[Transcript], counts: TokenCounts) -> None:
    """Apply the logit biases and the repetition, presence and frequency penalties, in place."""
    indexed = list(enumerate(transcripts))
    biased = [(index, each) for index, each in indexed if each.sampling.logit_bias]
    if biased:
        _add_logit_bias(scores, biased)
    penalised = [(index, each) for index, each in indexed if _has_penalty(each)]
    if penalised:
        _apply_penalties(scores, penalised, counts)


def forbid(scores: Tensor, transcripts: list[Transcript]) -> dict[int, TriptychError]:
    """Rule out, in place, the tokens that a format, a budget or an option does not allow.

    Returns, by batch index, the error of each format that cannot go on.
    """
    errors = _apply_grammars(scores, transcripts)
    too_short = [
        (index, each)
        for index, each in enumerate(transcripts)
        if each.sampling.min_tokens and each.generated < each.sampling.min_tokens
    ]
    if too_short:
        ends = [array("q", each.eos_token_ids | each.stop_token_ids) for _, each in too_short]
        # They become the least likely, but not impossible: a format may allow nothing else.
        _add(scores, too_short, ends, -1e30)
    repeating = {
        (index, each): array("q", each.repeating_tokens())
        for index, each in enumerate(transcripts)
        if each.sampling.no_repeat_ngram_size
    }
    if any(repeating.values()):
        _add(scores, list(repeating), list(repeating.values()), -1e30)
    forced = {
        (index, each): array("q", [token_id])
        for index, each in enumerate(transcripts)
        if (token_id := each.forced_token()) is not None
    }
    if forced:
        # What a format has ruled out stays so, as in the middle of a character.
        _add(scores, list(forced), list(forced.values()), 1e9)
    return errors


def _apply_grammars(scores: Tensor, transcripts: list[Transcript]) -> dict[int, TriptychError]:
    grammars = {
        index: each.grammar
        for index, each in enumerate(transcripts)
        if each.grammar and not each.finish
    }
    if not grammars:
        return {}
    bitmasks, errors = allowed_bitmasks(list(grammars.values()))
    device = scores.device
    bit_values = array_on(device, np.array([1 << bit for bit in range(8)], np.uint8))
    bits = array_on(device, bitmasks.view(np.uint8)).unsqueeze(2) & bit_values
    is_forbidden = bits.flatten(1).narrow(1, 0, scores.shape[1]) == 0
    batch_indices = indices_on(device, list(grammars))
    selected = scores.index_select(0, batch_indices).masked_fill_(is_forbidden, -torch.inf)
    scores.index_copy_(0, batch_indices, selected)
    return {index: error for index, error in zip(grammars, errors, strict=True) if error}


def _add_logit_bias(scores: Tensor, selected: IndexedTranscripts) -> None:
    token_ids = [each.biased_token_ids for _, each in selected]
    amounts = np.frombuffer(bytearray().join(each.biases for _, each in selected), np.float32)
    _add(scores, selected, token_ids, amounts)


def _has_penalty(transcript: Transcript) -> bool:
    sampling = transcript.sampling
    has_count_penalty = sampling.presence_penalty or sampling.frequency_penalty
    return bool(has_count_penalty or sampling.repetition_penalty != 1)


def _apply_penalties(scores: Tensor, selected: IndexedTranscripts, counts: TokenCounts) -> None:
    device = scores.device
    token_ids, times = counts.update([each for _, each in selected], device)
    options = [
        (
            each.sampling.repetition_penalty,
            each.sampling.presence_penalty,
            each.sampling.frequency_penalty,
        )
        for _, each in selected
    ]
    repetition, presence, frequency = values_on(device, options).split(1, dim=1)
    batch_indices = indices_on(device, [index for index, _ in selected]).unsqueeze(1)
    before = scores[batch_indices, token_ids]
    scaled = torch.where(before < 0, before * repetition, before / repetition)
    scores[batch_indices, token_ids] = scaled - (presence * (times > 0) + frequency * times)


def _add(
    scores: Tensor, selected: IndexedTranscripts, token_ids: "list[array[int]]", amounts: ArrayLike
) -> None:
    """Add to the scores of each selected transcript's `token_ids`."""
    columns = np.frombuffer(bytearray().join(token_ids), np.int64)
    if (columns >= scores.shape[1]).any():  # it would land among the next sequence's scores
        raise IndexError(f"token {columns.max()} is not among the model's {scores.shape[1]}")
    starts = [index * scores.shape[1] for index, _ in selected]
    places = np.repeat(starts, list(map(len, token_ids))) + columns
    values = values_on(scores.device, np.full(len(places), amounts, np.float32))
    scores.view(-1).index_add_(0, indices_on(scores.device, places), values)
