"""Temperature, top-k, top-p and min-p, for a whole batch at once. A GPU never sorts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.compiling import Compiled
from triptych.runner.tensors import indices_on, values_on

# Probabilities are added up as integers, whose sum is the same in any order.
MASS_OF_ONE = 2.0**40
# The bits of a float32 from 0 to 1 are in the order of its value, and make three such digits.
DIGIT_BITS = 10
DIGIT_SHIFTS = (20, 10, 0)
# NumPy sorts a row within the cache, several times as fast as the batch can be walked for a cut.
SORTING_DEVICES = ("cpu",)

Filter = Callable[[Tensor, list[SamplingParams]], None]


def apply_filters(scores: Tensor, options: list[SamplingParams]) -> None:
    """Rule out, in place, the tokens that each sequence's options leave out."""
    vocabulary = scores.shape[1]
    scores /= _column(scores, [each.temperature for each in options])
    has_top_k = [0 < each.top_k < vocabulary for each in options]
    has_top_p_alone = [each.top_p < 1 and not 0 < each.top_k < vocabulary for each in options]
    _apply_where(has_top_k, _keep_top_k, scores, options)
    _apply_where(has_top_p_alone, _keep_top_p, scores, options)
    _apply_where([each.min_p > 0 for each in options], _keep_min_p, scores, options)


def _apply_where(
    is_wanted: list[bool], change: Filter, scores: Tensor, options: list[SamplingParams]
) -> None:
    wanted = [index for index, each in enumerate(is_wanted) if each]
    if len(wanted) == len(options):
        change(scores, options)
    elif wanted:
        batch_indices = indices_on(scores.device, wanted)
        selected = scores.index_select(0, batch_indices)
        change(selected, [options[index] for index in wanted])
        scores.index_copy_(0, batch_indices, selected)


def _keep_top_k(scores: Tensor, options: list[SamplingParams]) -> None:
    """Apply top-p too, since its cut is then among a few tokens that are in order already."""
    counts = np.array([[each.top_k] for each in options])
    largest = scores.topk(int(counts.max()))
    last_ranks = indices_on(scores.device, counts - 1)
    scores.masked_fill_(scores < largest.values.gather(1, last_ranks), -torch.inf)
    if all(each.top_p >= 1 for each in options):
        return
    if scores.device.type in SORTING_DEVICES:
        _keep_top_p(scores, options)
        return
    probabilities = scores.softmax(dim=1)
    likeliest = probabilities.gather(1, largest.indices)
    is_cut = _cut_among(probabilities, _top_p(scores, options), likeliest, last_ranks)
    scores.masked_fill_(is_cut, -torch.inf)


def _keep_top_p(scores: Tensor, options: list[SamplingParams]) -> None:
    cut = _cut_by_sorting if scores.device.type in SORTING_DEVICES else _cut
    scores.masked_fill_(cut(scores.softmax(dim=1), _top_p(scores, options)), -torch.inf)


def _cut_by_sorting(probabilities: Tensor, top_p: Tensor) -> Tensor:
    """The very same as `_cut`, a row at a time."""
    is_cut = np.zeros(probabilities.shape, bool)
    for row, (share,), cut in zip(probabilities.numpy(), top_p.tolist(), is_cut, strict=True):
        ordered = np.sort(row[row > 0])[::-1]
        if not len(ordered):
            continue  # its logits are not finite, which fails it later
        totals = np.ceil(ordered * MASS_OF_ONE).astype(np.int64).cumsum()
        kept = totals.searchsorted(int(totals[-1] * share)) + 1
        least = ordered[kept - 1]
        np.less(row, least, out=cut)
        cut[np.flatnonzero(row == least)[kept - np.count_nonzero(row > least) :]] = True
    return torch.from_numpy(is_cut)


def _top_p(like: Tensor, options: list[SamplingParams]) -> Tensor:
    return _column(like, [each.top_p for each in options])


# These two are exact, so compiling changes no draw. The softmax before them would not be.


@Compiled
def _cut_among(
    probabilities: Tensor, top_p: Tensor, likeliest: Tensor, last_ranks: Tensor
) -> Tensor:
    masses = _masses(probabilities)
    wanted = _wanted_mass(masses, top_p)
    too_few = (_masses(likeliest).cumsum(dim=1) < wanted).sum(dim=1, keepdim=True)
    return _cut_at(likeliest.gather(1, too_few.minimum(last_ranks)), probabilities, masses, wanted)


@Compiled
def _cut(probabilities: Tensor, top_p: Tensor) -> Tensor:
    masses = _masses(probabilities)
    wanted = _wanted_mass(masses, top_p)
    return _cut_at(_least_kept(probabilities, masses, wanted), probabilities, masses, wanted)


def compile_top_p(vocabulary: int, device: torch.device) -> None:
    """Raises `ArithmeticError` unless the compiled cuts are the very same as the plain ones."""
    generator = torch.Generator().manual_seed(0)
    with _cut.warming_up(), _cut_among.warming_up():
        for sequences in (8, 1):
            # Rounded, so that many are equal.
            scores = (3 * torch.randn(sequences, vocabulary, generator=generator)).round()
            probabilities = scores.to(device).softmax(dim=1)
            top_p = _column(probabilities, [0.9 - 0.1 * at for at in range(sequences)])
            likeliest = probabilities.topk(20).values, indices_on(device, [[19]] * sequences)
            cuts: list[tuple[Compiled[..., Tensor], Any]] = [(_cut, ()), (_cut_among, likeliest)]
            for cut, more in cuts:
                if not cut(probabilities, top_p, *more).equal(
                    cut.plain(probabilities, top_p, *more)
                ):
                    raise ArithmeticError("it keeps other tokens than the plain path does")


def _least_kept(probabilities: Tensor, masses: Tensor, wanted: Tensor) -> Tensor:
    """The largest probability that, with all that are no smaller, makes up the `wanted` mass.

    This is a radix selection. Each round finds one more digit, from a histogram of the tokens that
    share the digits found so far.
    """
    base = 1 << DIGIT_BITS
    bits = probabilities.view(torch.int32)
    found = torch.zeros_like(wanted)
    for shift in DIGIT_SHIFTS:
        leading = bits >> shift
        candidates = masses * ((leading >> DIGIT_BITS) == found)
        # Largest digit first.
        ranks = (base - 1 - (leading & (base - 1))).long()
        histogram = masses.new_zeros(len(masses), base).scatter_add_(1, ranks, candidates)
        is_too_little = histogram.cumsum(dim=1) < wanted
        wanted = wanted - (histogram * is_too_little).sum(dim=1, keepdim=True)
        found = found * base + base - 1 - is_too_little.sum(dim=1, keepdim=True)
    return found.int().view(torch.float32)


def _cut_at(least: Tensor, probabilities: Tensor, masses: Tensor, wanted: Tensor) -> Tensor:
    """Cut all but what is likelier than `least`, and the first of its equals that are `wanted`."""
    missing = wanted - (masses * (probabilities > least)).sum(dim=1, keepdim=True)
    each = _masses(least).clamp(min=1)
    equals_needed = (missing + each - 1) // each
    is_equal = probabilities == least
    is_spare = is_equal & (is_equal.cumsum(dim=1, dtype=torch.int32) > equals_needed)
    return (probabilities < least) | is_spare


def _masses(probabilities: Tensor) -> Tensor:
    return (probabilities * MASS_OF_ONE).ceil().long()


def _wanted_mass(masses: Tensor, top_p: Tensor) -> Tensor:
    """At least one unit, so that the likeliest token always stays."""
    total = masses.sum(dim=1, keepdim=True)
    return (total * top_p.double()).long().clamp(min=1)


def _keep_min_p(scores: Tensor, options: list[SamplingParams]) -> None:
    margins = _column(scores, [math.log(each.min_p) for each in options])
    scores.masked_fill_(scores < scores.amax(dim=1, keepdim=True) + margins, -torch.inf)


def _column(like: Tensor, values: list[float]) -> Tensor:
    return values_on(like.device, values)[:, None]
