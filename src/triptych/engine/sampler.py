"""Chooses tokens. A choice depends on the transcript and its seed, never on the batch."""

import hashlib

import torch
from torch import Tensor

from triptych.engine.transcript import Transcript

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows
NOT_FINITE = "the model's logits are not finite; try a wider --dtype"


def sample(logits: Tensor, transcripts: list[Transcript]) -> list[int | None]:
    """A token for each row of `logits`, or None where the model's output is not a number."""
    logits = logits.float()
    sound = logits.sum(dim=1).isfinite()
    for scores, transcript in zip(logits, transcripts, strict=True):
        _penalise(scores, transcript)
        if transcript.sampling.temperature >= GREEDY_BELOW:
            _randomise(scores, transcript)
    chosen = torch.where(sound, logits.argmax(dim=1), -1).tolist()
    return [token_id if token_id >= 0 else None for token_id in chosen]


def _penalise(scores: Tensor, transcript: Transcript) -> None:
    if (penalty := transcript.sampling.repetition_penalty) != 1:
        seen = torch.tensor(list(set(transcript.token_ids)), device=scores.device)
        before = scores[seen]
        scores[seen] = torch.where(before < 0, before * penalty, before / penalty)
    if transcript.generated < transcript.sampling.min_tokens:
        scores[list(transcript.eos_token_ids)] = -torch.inf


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
    key = hashlib.blake2b(
        f"{sampling.seed} {transcript.generated}".encode(), digest_size=8
    ).digest()
    generator = torch.Generator(scores.device).manual_seed(int.from_bytes(key))
    uniform = torch.rand(len(scores), generator=generator, device=scores.device)
    scores -= (-uniform.clamp_(min=1e-20).log()).log()
