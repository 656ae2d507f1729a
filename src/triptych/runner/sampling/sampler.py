"""Samples tokens. Each depends on its transcript and its seed, never on the rest of the batch.

A batch index is a sequence's place in `transcripts`, and along the first axis of the logits. Each
stage works at once on all the sequences that ask for it, so a large batch launches no more
operations than a small one, and only the results leave the device.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.errors import TriptychError
from triptych.runner.sampling.filters import apply_filters
from triptych.runner.sampling.noise import draw_tokens
from triptych.runner.sampling.penalties import forbid, penalise
from triptych.runner.sampling.token_counts import TokenCounts
from triptych.runner.sampling.transcript import Logprobs, SampledToken, Transcript
from triptych.runner.tensors import HostCopy, indices_on

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows
NOT_FINITE = "the model's logits are not finite; try a wider --dtype"


class DeviceSamples(NamedTuple):
    """A step's sampled tokens and log probabilities, still on the device."""

    token_ids: Tensor  # always within the vocabulary, since the next step may read them unchecked
    is_finite: Tensor
    errors: dict[int, TriptychError]  # by batch index
    alternatives: dict[int, int]  # by the batch index of each that asked for log probabilities
    # If any did: token ids and their log probabilities, as [those sequences, 1 + alternatives].
    reported: tuple[Tensor, ...]


class SamplesInTransit:
    """A step's samples on their way to the host."""

    def __init__(self, samples: DeviceSamples) -> None:
        self._errors = samples.errors
        self._alternatives = samples.alternatives
        self._copy = HostCopy(samples.token_ids.where(samples.is_finite, -1), *samples.reported)

    def wait(self) -> list[SampledToken | TriptychError]:
        """Return each sequence's next token, or the reason that it has none."""
        token_ids, *reported = (each.tolist() for each in self._copy.wait())
        logprobs: dict[int, Logprobs] = {}
        for (index, alternatives), ids, values in zip(
            self._alternatives.items(), *reported, strict=True
        ):
            logprobs[index] = list(zip(ids, values, strict=True))[: 1 + alternatives]
        results: list[SampledToken | TriptychError] = [
            SampledToken(token_id, logprobs.get(index))
            if token_id >= 0
            else TriptychError(NOT_FINITE)
            for index, token_id in enumerate(token_ids)
        ]
        for index, error in self._errors.items():
            results[index] = error
        return results


def sample(
    logits: Tensor, transcripts: list[Transcript], counts: TokenCounts | None = None
) -> list[SampledToken | TriptychError]:
    """Return each transcript's next token, or the reason that it has none. Overwrites `logits`."""
    return SamplesInTransit(draw(logits, transcripts, counts)).wait()


def draw(
    logits: Tensor, transcripts: list[Transcript], counts: TokenCounts | None = None
) -> DeviceSamples:
    """Queue all of sampling on the device, without ever waiting for it.

    Give the same `counts` at every step, or penalties must read each transcript from its start.
    """
    scores = logits.float().contiguous()
    is_finite = _finite_rows(scores)

    # Log probabilities are the model's own, so they are taken before the scores are changed.
    alternatives = {
        index: each.sampling.logprobs
        for index, each in enumerate(transcripts)
        if each.sampling.logprobs is not None
    }
    logprobs = None
    if alternatives:
        asking = indices_on(scores.device, list(alternatives))
        logprobs = scores.index_select(0, asking).log_softmax(dim=1)

    penalise(scores, transcripts, counts or TokenCounts())
    errors = forbid(scores, transcripts)
    token_ids = _choose(scores, transcripts)

    reported: tuple[Tensor, ...] = ()
    if logprobs is not None:
        reported = report_logprobs(
            logprobs, token_ids.index_select(0, asking), max(alternatives.values())
        )
    return DeviceSamples(token_ids, is_finite, errors, alternatives, reported)


def _finite_rows(scores: Tensor) -> Tensor:
    if not scores.is_cpu:
        return scores.sum(dim=1).isfinite()
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.isfinite(scores.numpy().sum(axis=1)))


def _best(scores: Tensor) -> Tensor:
    """On a CPU, NumPy's is many times faster than torch's."""
    return (
        torch.from_numpy(scores.numpy().argmax(axis=1)) if scores.is_cpu else scores.argmax(dim=1)
    )


def report_logprobs(logprobs: Tensor, chosen: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
    """The ids and log probabilities of each chosen token, and then of the likeliest."""
    likeliest = logprobs.topk(min(alternatives, logprobs.shape[1])).indices
    token_ids = torch.cat((chosen[:, None], likeliest), dim=1)
    return token_ids, logprobs.gather(1, token_ids)


def _choose(scores: Tensor, transcripts: list[Transcript]) -> Tensor:
    """Take each greedy sequence's best token, and draw the others'."""
    drawing = [
        index for index, each in enumerate(transcripts) if each.sampling.temperature >= GREEDY_BELOW
    ]
    if not drawing:
        return _best(scores)
    if len(drawing) == len(transcripts):
        return _filter_and_draw(scores, transcripts)
    batch_indices = indices_on(scores.device, drawing)
    selected = scores.index_select(0, batch_indices)
    drawn = _filter_and_draw(selected, [transcripts[index] for index in drawing])
    return _best(scores).index_copy_(0, batch_indices, drawn)


def _filter_and_draw(scores: Tensor, transcripts: list[Transcript]) -> Tensor:
    options = [each.sampling for each in transcripts]
    apply_filters(scores, options)
    token_indices = [each.generated for each in transcripts]
    return draw_tokens(scores, [each.seed for each in options], token_indices)
