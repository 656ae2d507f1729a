"""Draws a token for each sequence, by noise that depends only on its seed and the token's index."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from triptych.runner.tensors import array_on

GROUP_TOKENS = 256
# SplitMix64's constants, as the signed numbers that torch takes. Its arithmetic wraps around.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
MIXING = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def draw_tokens(scores: Tensor, seeds: list[int], token_indices: list[int]) -> Tensor:
    """Draw from each softmax of `scores`, as the largest score after Gumbel noise is added.

    Unlike a walk along the cumulative sum, rounding changes such a draw only at a near tie. It
    draws a group of tokens and then one of the group, which takes noise for a few hundred values
    and not for the whole vocabulary.
    """
    spare = -scores.shape[1] % GROUP_TOKENS
    padded = pad(scores, (0, spare), value=-torch.inf) if spare else scores
    groups = padded.unflatten(1, (-1, GROUP_TOKENS))
    group_count = groups.shape[1]
    noise = _gumbel_noise(scores.device, seeds, token_indices, group_count + GROUP_TOKENS)
    group_noise, token_noise = noise.split([group_count, GROUP_TOKENS], dim=1)

    # Relative to the largest, so that the noise is not lost beside a huge score.
    group_scores = groups.logsumexp(dim=2)
    group = (_below_largest(group_scores) + group_noise).argmax(dim=1)
    members = groups.gather(1, group[:, None, None].expand(-1, 1, GROUP_TOKENS)).squeeze(1)
    member = (_below_largest(members) + token_noise).argmax(dim=1)
    # Logits that are not finite could point at the padding. They are refused later.
    token_ids: Tensor = group * GROUP_TOKENS + member
    return token_ids.clamp(max=scores.shape[1] - 1)


def _below_largest(scores: Tensor) -> Tensor:
    return scores - scores.amax(dim=1, keepdim=True)


def _gumbel_noise(
    device: torch.device, seeds: list[int], token_indices: list[int], count: int
) -> Tensor:
    """`[sequences, count]`, from a counter, so that one launch serves any number of seeds."""
    keys = np.array([[seed % 2**64 for seed in seeds], token_indices], np.uint64)
    seed, token_index = array_on(device, keys.view(np.int64)).unsqueeze(2).unbind()
    counters = token_index * count + torch.arange(1, count + 1, device=device)
    bits = _mix(_mix(seed) + counters * GOLDEN_GAMMA)
    # In float64, whose smallest steps near 1 give the rare large noise that a rare token needs.
    uniform = (_shift_right(bits, 12).double() + 0.5) / 2**52
    return uniform.log_().neg_().log_().neg_()


def _mix(bits: Tensor) -> Tensor:
    for shift, multiplier in MIXING:
        bits = (bits ^ _shift_right(bits, shift)) * multiplier
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """As of unsigned numbers, which torch cannot shift."""
    return (bits >> shift) & ((1 << (64 - shift)) - 1)
