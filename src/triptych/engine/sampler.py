"""Chooses tokens. A choice depends on the transcript and its seed, never on the batch."""

import hashlib
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from triptych.engine.transcript import Logprobs, Transcript
from triptych.errors import InvalidRequest, TriptychError

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows
NOT_FINITE = "the model's logits are not finite; try a wider --dtype"


class Choice(NamedTuple):
    token_id: int
    logprobs: Logprobs | None


def sample(logits: Tensor, transcripts: list[Transcript]) -> list[Choice | TriptychError]:
    """A choice for each row of `logits`, which it overwrites, or why that row has none."""
    logits = logits.float()
    sound = logits.sum(dim=1).isfinite()
    logprobs: dict[int, Tensor] = {}
    errors: dict[int, TriptychError] = {}
    for row, (scores, transcript) in enumerate(zip(logits, transcripts, strict=True)):
        if transcript.sampling.logprobs is not None:
            logprobs[row] = scores.log_softmax(dim=0)
        _penalise(scores, transcript)
        try:
            _forbid(scores, transcript)
        except InvalidRequest as error:
            errors[row] = error
        if transcript.sampling.temperature >= GREEDY_BELOW:
            _randomise(scores, transcript)
    choices: list[Choice | TriptychError] = []
    for row, token_id in enumerate(torch.where(sound, logits.argmax(dim=1), -1).tolist()):
        if row in errors or token_id < 0:
            choices.append(errors.get(row, TriptychError(NOT_FINITE)))
        else:
            count = transcripts[row].sampling.logprobs
            choices.append(Choice(token_id, _report(logprobs.get(row), token_id, count or 0)))
    return choices


def _penalise(scores: Tensor, transcript: Transcript) -> None:
    sampling = transcript.sampling
    if bias := sampling.logit_bias:
        scores[_indices(bias, scores)] += scores.new_tensor(list(bias.values()))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = _indices(set(transcript.token_ids), scores)
        before = scores[seen]
        scores[seen] = torch.where(before < 0, before * penalty, before / penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        answer = _indices(transcript.token_ids[transcript.prompt_length :], scores)
        said, counts = answer.unique(return_counts=True)
        scores[said] -= sampling.presence_penalty + sampling.frequency_penalty * counts


def _forbid(scores: Tensor, transcript: Transcript) -> None:
    if transcript.grammar:
        allowed = torch.frombuffer(bytearray(transcript.grammar.allowed()), dtype=torch.uint8)
        scores.masked_fill_(allowed[: len(scores)].to(scores.device) == 0, -torch.inf)
    if transcript.generated < transcript.sampling.min_tokens:
        # Last in line, but not impossible: a format may allow nothing else.
        scores[_indices(transcript.eos_token_ids | transcript.stop_token_ids, scores)] -= 1e30


def _randomise(scores: Tensor, transcript: Transcript) -> None:
    """Filter, then add Gumbel noise, so that the largest score is a draw from the distribution.

    Unlike a walk along the cumulative sum, rounding changes this draw only at a near tie.
    """
    sampling = transcript.sampling
    scores /= sampling.temperature
    if 0 < sampling.top_k < len(scores):
        scores.masked_fill_(scores < scores.topk(sampling.top_k).values[-1], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = scores.softmax(dim=0).sort(descending=True)
        beyond = probabilities.cumsum(dim=0)[:-1] >= sampling.top_p
        scores[order[1:][beyond]] = -torch.inf
    if sampling.min_p:
        scores.masked_fill_(scores < scores.max() + math.log(sampling.min_p), -torch.inf)
    key = f"{sampling.seed} {transcript.generated}".encode()
    seed = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
    generator = torch.Generator(scores.device).manual_seed(seed)
    uniform = torch.rand(len(scores), generator=generator, device=scores.device)
    scores -= (-uniform.clamp_(min=1e-20).log()).log()


def _report(logprobs: Tensor | None, token_id: int, count: int) -> Logprobs | None:
    if logprobs is None:
        return None
    token_ids = [token_id, *logprobs.topk(min(count, len(logprobs))).indices.tolist()]
    return list(zip(token_ids, logprobs[token_ids].tolist(), strict=True))


def _indices(token_ids: Iterable[int], scores: Tensor) -> Tensor:
    return torch.tensor(list(token_ids), dtype=torch.long, device=scores.device)
