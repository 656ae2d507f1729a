"""Samples tokens. Each depends on its transcript and its seed, never on the rest of the batch.

A batch index is a sequence's place in `transcripts`, and along the first axis of the logits. Each
stage works at once on all the sequences that ask for it, and only the results leave the device.
"""

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.errors import TriptychError
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.sampling.penalties import forbid, penalise
from triptych.runner.sampling.transcript import Logprobs, SampledToken, Transcript
from triptych.runner.tensors import indices_on, values_on

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows
NOT_FINITE = "the model's logits are not finite; try a wider --dtype"


class DeviceSamples(NamedTuple):
    """A step's sampled tokens and log probabilities, still on the device."""

    token_ids: Tensor  # -1 where the logits are not finite
    errors: dict[int, TriptychError]  # by batch index
    reported_batch_indices: list[int]  # the sequences that asked for log probabilities
    reported_ids: Tensor  # [those sequences, the sampled token and then the likeliest]
    reported_logprobs: Tensor


def sample(logits: Tensor, transcripts: list[Transcript]) -> list[SampledToken | TriptychError]:
    """Return each transcript's next token, or the reason that it has none. Overwrites `logits`."""
    drawn = draw(logits, transcripts)
    logprobs = _read_logprobs(drawn, transcripts)
    results: list[SampledToken | TriptychError] = []
    for index, token_id in enumerate(drawn.token_ids.tolist()):
        if index in drawn.errors:
            results.append(drawn.errors[index])
        elif token_id < 0:
            results.append(TriptychError(NOT_FINITE))
        else:
            results.append(SampledToken(token_id, logprobs.get(index)))
    return results


def draw(logits: Tensor, transcripts: list[Transcript]) -> DeviceSamples:
    """Queue all of sampling on the device, without ever waiting for it."""
    scores = logits.float()
    is_finite = scores.sum(dim=1).isfinite()

    # Log probabilities are the model's own, so they are taken before the scores are changed.
    samplings = [each.sampling for each in transcripts]
    reported = [index for index, each in enumerate(samplings) if each.logprobs is not None]
    reported_on_device = indices_on(scores.device, reported)
    logprobs = scores.index_select(0, reported_on_device).log_softmax(dim=1)

    penalise(scores, transcripts)
    errors = forbid(scores, transcripts)
    _apply_where(
        _filter_and_add_noise, scores, transcripts, lambda each: each.temperature >= GREEDY_BELOW
    )
    token_ids = scores.argmax(dim=1)

    most = max((samplings[index].logprobs or 0 for index in reported), default=0)
    likeliest = logprobs.topk(min(most, scores.shape[1])).indices
    sampled = token_ids.index_select(0, reported_on_device)
    reported_ids = torch.cat((sampled[:, None], likeliest), dim=1)
    return DeviceSamples(
        token_ids.where(is_finite, -1),
        errors,
        reported,
        reported_ids,
        logprobs.gather(1, reported_ids),
    )


def _read_logprobs(drawn: DeviceSamples, transcripts: list[Transcript]) -> dict[int, Logprobs]:
    """Copy from the device as many log probabilities as each sequence asked for, by batch index."""
    by_index = {}
    for index, token_ids, logprobs in zip(
        drawn.reported_batch_indices,
        drawn.reported_ids.tolist(),
        drawn.reported_logprobs.tolist(),
        strict=True,
    ):
        count = 1 + (transcripts[index].sampling.logprobs or 0)
        by_index[index] = list(zip(token_ids, logprobs, strict=True))[:count]
    return by_index


def _apply_where(
    change: Callable[[Tensor, list[Transcript]], None],
    scores: Tensor,
    transcripts: list[Transcript],
    is_wanted: Callable[[SamplingParams], bool],
) -> None:
    """Let `change` alter, in place, the scores of the sequences whose options ask for it."""
    wanted = [index for index, each in enumerate(transcripts) if is_wanted(each.sampling)]
    if wanted and len(wanted) == len(transcripts):
        change(scores, transcripts)
    elif wanted:
        batch_indices = indices_on(scores.device, wanted)
        selected = scores.index_select(0, batch_indices)
        change(selected, [transcripts[index] for index in wanted])
        scores.index_copy_(0, batch_indices, selected)


def _filter_and_add_noise(scores: Tensor, transcripts: list[Transcript]) -> None:
    """Filter, then add Gumbel noise, so that the largest score is a draw from the distribution.

    Unlike a walk along the cumulative sum, rounding changes this draw only at a near tie.
    """
    scores /= _column(scores, [each.sampling.temperature for each in transcripts])
    _apply_where(_keep_top_k, scores, transcripts, lambda each: 0 < each.top_k < scores.shape[1])
    _apply_where(_keep_top_p, scores, transcripts, lambda each: each.top_p < 1)
    _apply_where(_keep_min_p, scores, transcripts, lambda each: each.min_p > 0)
    _add_gumbel_noise(scores, transcripts)


def _add_gumbel_noise(scores: Tensor, transcripts: list[Transcript]) -> None:
    """Seed each sequence's noise by its own seed and the index of the token in its answer."""
    uniform = torch.empty_like(scores)
    generator = torch.Generator(scores.device)
    for noise, transcript in zip(uniform, transcripts, strict=True):
        key = f"{transcript.sampling.seed} {transcript.generated}".encode()
        digest = hashlib.blake2b(key, digest_size=8).digest()
        generator.manual_seed(int.from_bytes(digest))
        noise.uniform_(generator=generator)
    scores -= uniform.clamp_(min=1e-20).log_().neg_().log_()


def _keep_top_k(scores: Tensor, transcripts: list[Transcript]) -> None:
    counts = np.array([[each.sampling.top_k] for each in transcripts])
    largest = scores.topk(int(counts.max())).values
    least = largest.gather(1, indices_on(scores.device, counts - 1))
    scores.masked_fill_(scores < least, -torch.inf)


def _keep_top_p(scores: Tensor, transcripts: list[Transcript]) -> None:
    probabilities, order = scores.softmax(dim=1).sort(descending=True, stable=True)
    top_p = _column(scores, [each.sampling.top_p for each in transcripts])
    is_beyond = probabilities.cumsum(dim=1)[:, :-1] >= top_p
    is_masked = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, order[:, 1:], is_beyond)
    scores.masked_fill_(is_masked, -torch.inf)


def _keep_min_p(scores: Tensor, transcripts: list[Transcript]) -> None:
    margins = _column(scores, [math.log(each.sampling.min_p) for each in transcripts])
    scores.masked_fill_(scores < scores.amax(dim=1, keepdim=True) + margins, -torch.inf)


def _column(scores: Tensor, values: list[float]) -> Tensor:
    return values_on(scores.device, values)[:, None]
