"""What a request's options do to the scores of particular tokens, for a whole batch at once."""

from array import array
from collections.abc import Collection
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from triptych.errors import InvalidRequest, TriptychError
from triptych.runner.sampling.transcript import Transcript
from triptych.runner.tensors import indices_on, values_on

Rows = list[tuple[int, Transcript]]


def penalise(scores: Tensor, transcripts: list[Transcript]) -> None:
    every = list(enumerate(transcripts))
    if rows := [(row, each) for row, each in every if each.sampling.logit_bias]:
        biases = [each.sampling.logit_bias for _, each in rows]
        amounts = values_on(scores.device, list(chain(*(bias.values() for bias in biases))))
        scores[_places(scores, rows, [array("q", bias) for bias in biases])] += amounts
    if rows := [(row, each) for row, each in every if each.sampling.repetition_penalty != 1]:
        _penalise_repetition(scores, rows)
    if rows := [(row, each) for row, each in every if _minds_counts(each)]:
        _penalise_counts(scores, rows)


def forbid(scores: Tensor, transcripts: list[Transcript]) -> dict[int, TriptychError]:
    """Returns, by row, why a format cannot go on."""
    errors: dict[int, TriptychError] = {}
    for row, transcript in enumerate(transcripts):
        try:
            if transcript.grammar:
                allowed = torch.frombuffer(
                    bytearray(transcript.grammar.allowed()), dtype=torch.uint8
                )
                allowed = allowed[: scores.shape[1]].to(scores.device, non_blocking=True)
                scores[row].masked_fill_(allowed == 0, -torch.inf)
        except InvalidRequest as error:
            errors[row] = error
    every = enumerate(transcripts)
    if rows := [(row, each) for row, each in every if each.generated < each.sampling.min_tokens]:
        ends = [array("q", each.eos_token_ids | each.stop_token_ids) for _, each in rows]
        # Last in line, but not impossible: a format may allow nothing else.
        scores[_places(scores, rows, ends)] -= 1e30
    return errors


def _penalise_repetition(scores: Tensor, rows: Rows) -> None:
    seen = [each.distinct_token_ids() for _, each in rows]
    penalties = np.repeat([each.sampling.repetition_penalty for _, each in rows], _sizes(seen))
    places, penalty = _places(scores, rows, seen), values_on(scores.device, penalties)
    before = scores[places]
    scores[places] = torch.where(before < 0, before * penalty, before / penalty)


def _minds_counts(transcript: Transcript) -> bool:
    return bool(transcript.sampling.presence_penalty or transcript.sampling.frequency_penalty)


def _penalise_counts(scores: Tensor, rows: Rows) -> None:
    said, amounts = [], []
    for _, transcript in rows:
        counts, sampling = transcript.answer_counts(), transcript.sampling
        said.append(array("q", counts))
        times = np.fromiter(counts.values(), np.float32, len(counts))
        amounts.append(sampling.presence_penalty + sampling.frequency_penalty * times)
    scores[_places(scores, rows, said)] -= values_on(scores.device, np.concatenate(amounts))


def _places(scores: Tensor, rows: Rows, token_ids: "list[array[int]]") -> tuple[Tensor, Tensor]:
    """An index into `scores` for each row's tokens."""
    repeated = np.repeat([row for row, _ in rows], _sizes(token_ids))
    columns = np.frombuffer(bytearray().join(token_ids), np.int64)
    return indices_on(scores.device, repeated), indices_on(scores.device, columns)


def _sizes(groups: "Collection[array[int]]") -> list[int]:
    return [len(group) for group in groups]
