"""Chooses tokens. A choice depends on the transcript and its seed, never on the batch.

Each stage works on all the rows that want it at once, and only the results leave the device.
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
from triptych.runner.sampling.transcript import SampledToken, Transcript
from triptych.runner.tensors import indices_on, values_on

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows
NOT_FINITE = "the model's logits are not finite; try a wider --dtype"


class DeviceSamples(NamedTuple):
    """A step's choices, still on the device."""

    token_ids: Tensor  # -1 where the logits are not finite
    errors: dict[int, TriptychError]  # by row
    reported_rows: list[int]
    reported_ids: Tensor  # [reported rows, the chosen token and then the likeliest]
    reported_logprobs: Tensor


def sample(logits: Tensor, transcripts: list[Transcript]) -> list[SampledToken | TriptychError]:
    """A choice for each row of `logits`, which it overwrites, or why that row has none."""
    drawn, reports = draw(logits, transcripts), {}
    for row, token_ids, logprobs in zip(
        drawn.reported_rows,
        drawn.reported_ids.tolist(),
        drawn.reported_logprobs.tolist(),
        strict=True,
    ):
        count = 1 + (transcripts[row].sampling.logprobs or 0)
        reports[row] = list(zip(token_ids, logprobs, strict=True))[:count]
    return [
        drawn.errors.get(row)
        or (TriptychError(NOT_FINITE) if token_id < 0 else SampledToken(token_id, reports.get(row)))
        for row, token_id in enumerate(drawn.token_ids.tolist())
    ]


def draw(logits: Tensor, transcripts: list[Transcript]) -> DeviceSamples:
    """Never waits for the device."""
    scores, samplings = logits.float(), [each.sampling for each in transcripts]
    is_sound = scores.sum(dim=1).isfinite()
    reported = [row for row, each in enumerate(samplings) if each.logprobs is not None]
    rows = indices_on(scores.device, reported)
    logprobs = scores.index_select(0, rows).log_softmax(dim=1)
    penalise(scores, transcripts)
    errors = forbid(scores, transcripts)
    _on_rows(_randomise, scores, transcripts, lambda each: each.temperature >= GREEDY_BELOW)
    token_ids = scores.argmax(dim=1)
    most = max((samplings[row].logprobs or 0 for row in reported), default=0)
    likeliest = logprobs.topk(min(most, scores.shape[1])).indices
    reported_ids = torch.cat((token_ids.index_select(0, rows)[:, None], likeliest), dim=1)
    return DeviceSamples(
        token_ids.where(is_sound, -1),
        errors,
        reported,
        reported_ids,
        logprobs.gather(1, reported_ids),
    )


def _on_rows(
    change: Callable[[Tensor, list[Transcript]], None],
    scores: Tensor,
    transcripts: list[Transcript],
    is_wanted: Callable[[SamplingParams], bool],
) -> None:
    wanted = [row for row, each in enumerate(transcripts) if is_wanted(each.sampling)]
    if wanted and len(wanted) == len(transcripts):
        change(scores, transcripts)
    elif wanted:
        rows = indices_on(scores.device, wanted)
        change(part := scores.index_select(0, rows), [transcripts[row] for row in wanted])
        scores.index_copy_(0, rows, part)


def _randomise(scores: Tensor, transcripts: list[Transcript]) -> None:
    """Filter, then add Gumbel noise, so that the largest score is a draw from the distribution.

    Unlike a walk along the cumulative sum, rounding changes this draw only at a near tie.
    """
    scores /= _column(scores, [each.sampling.temperature for each in transcripts])
    _on_rows(_keep_top_k, scores, transcripts, lambda each: 0 < each.top_k < scores.shape[1])
    _on_rows(_keep_top_p, scores, transcripts, lambda each: each.top_p < 1)
    _on_rows(_keep_min_p, scores, transcripts, lambda each: each.min_p > 0)
    uniform, generator = torch.empty_like(scores), torch.Generator(scores.device)
    for row, transcript in zip(uniform, transcripts, strict=True):
        key = f"{transcript.sampling.seed} {transcript.generated}".encode()
        generator.manual_seed(int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()))
        row.uniform_(generator=generator)
    scores -= uniform.clamp_(min=1e-20).log_().neg_().log_()


def _keep_top_k(scores: Tensor, transcripts: list[Transcript]) -> None:
    counts = np.array([[each.sampling.top_k] for each in transcripts])
    least = scores.topk(int(counts.max())).values.gather(1, indices_on(scores.device, counts - 1))
    scores.masked_fill_(scores < least, -torch.inf)


def _keep_top_p(scores: Tensor, transcripts: list[Transcript]) -> None:
    probabilities, order = scores.softmax(dim=1).sort(descending=True, stable=True)
    top_p = _column(scores, [each.sampling.top_p for each in transcripts])
    is_beyond = probabilities.cumsum(dim=1)[:, :-1] >= top_p
    hidden = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, order[:, 1:], is_beyond)
    scores.masked_fill_(hidden, -torch.inf)


def _keep_min_p(scores: Tensor, transcripts: list[Transcript]) -> None:
    margins = _column(scores, [math.log(each.sampling.min_p) for each in transcripts])
    scores.masked_fill_(scores < scores.amax(dim=1, keepdim=True) + margins, -torch.inf)


def _column(scores: Tensor, values: list[float]) -> Tensor:
    return values_on(scores.device, values)[:, None]
