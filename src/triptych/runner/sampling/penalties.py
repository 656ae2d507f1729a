"""What a request's options do to the scores of particular tokens, for a whole batch at once."""

from array import array
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from triptych.errors import TriptychError
from triptych.protocol.grammar import allowed_bitmasks
from triptych.runner.sampling.transcript import Transcript
from triptych.runner.tensors import array_on, indices_on, values_on

# Some of a batch's transcripts, each with its batch index.
IndexedTranscripts = list[tuple[int, Transcript]]


def penalise(scores: Tensor, transcripts: list[Transcript]) -> None:
    """Apply the logit biases and the repetition, presence and frequency penalties, in place."""
    indexed = list(enumerate(transcripts))
    biased = [(index, each) for index, each in indexed if each.sampling.logit_bias]
    if biased:
        _add_logit_bias(scores, biased)
    penalised = [(index, each) for index, each in indexed if each.sampling.repetition_penalty != 1]
    if penalised:
        _penalise_repetition(scores, penalised)
    counted = [(index, each) for index, each in indexed if _has_count_penalty(each)]
    if counted:
        _penalise_counts(scores, counted)


def forbid(scores: Tensor, transcripts: list[Transcript]) -> dict[int, TriptychError]:
    """Rule out, in place, the tokens that a format or `min_tokens` does not allow.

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
        scores[_score_indices(scores, too_short, ends)] -= 1e30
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
    scores[_score_indices(scores, selected, token_ids)] += values_on(scores.device, amounts)


def _penalise_repetition(scores: Tensor, selected: IndexedTranscripts) -> None:
    seen = [each.distinct_token_ids() for _, each in selected]
    penalties = np.repeat([each.sampling.repetition_penalty for _, each in selected], _sizes(seen))
    indices = _score_indices(scores, selected, seen)
    penalty = values_on(scores.device, penalties)
    before = scores[indices]
    scores[indices] = torch.where(before < 0, before * penalty, before / penalty)


def _has_count_penalty(transcript: Transcript) -> bool:
    return bool(transcript.sampling.presence_penalty or transcript.sampling.frequency_penalty)


def _penalise_counts(scores: Tensor, selected: IndexedTranscripts) -> None:
    token_ids, amounts = [], []
    for _, transcript in selected:
        counts = transcript.answer_counts()
        sampling = transcript.sampling
        token_ids.append(array("q", counts))
        times = np.fromiter(counts.values(), np.float32, len(counts))
        amounts.append(sampling.presence_penalty + sampling.frequency_penalty * times)
    indices = _score_indices(scores, selected, token_ids)
    scores[indices] -= values_on(scores.device, np.concatenate(amounts))


def _score_indices(
    scores: Tensor, selected: IndexedTranscripts, token_ids: "list[array[int]]"
) -> tuple[Tensor, Tensor]:
    """Return the index into `scores` that picks out each selected transcript's `token_ids`."""
    batch_indices = np.repeat([index for index, _ in selected], _sizes(token_ids))
    columns = np.frombuffer(bytearray().join(token_ids), np.int64)
    return indices_on(scores.device, batch_indices), indices_on(scores.device, columns)


def _sizes(groups: "Collection[array[int]]") -> list[int]:
    return [len(group) for group in groups]
