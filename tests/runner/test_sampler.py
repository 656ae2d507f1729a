"""The sampler, against transformers' own warpers."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.emulation import emulate_gpu, forbid_plain_fallback
from tests.support.runners import DEVICE, IS_EMULATED, transcript
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.sampling.filters import apply_filters, compile_top_p
from triptych.runner.sampling.penalties import penalise
from triptych.runner.sampling.sampler import sample
from triptych.runner.sampling.token_counts import TokenCounts
from triptych.runner.sampling.transcript import Transcript
from triptych.structured_output.grammar import Grammar, GrammarSpec, lark_source


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 8, 1.0, 0), (0.5, 3, 1.0, 0), (2.0, 6, 0.7, 0), (1.0, 99, 1e-9, 0), (1.5, 8, 1.0, 0.4)],
)
def test_draws_follow_transformers_distribution(temperature, top_k, top_p, min_p):
    logits, draws = torch.tensor([[0.1, 2.0, -1.0, 1.5, 0.7, 1.0, -0.5, 0.4]]), 4000
    warped = TemperatureLogitsWarper(temperature)(None, logits)
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, warped))
    warped = MinPLogitsWarper(min_p)(None, warped)
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    by_seed = [transcript(1, seed=seed, **options) for seed in range(draws // 2)]
    by_index = [transcript(1, **options) for _ in range(draws // 2)]
    for index, each in enumerate(by_index):
        each.token_ids += [1] * index
    counts = Counter(each.token_id for each in sample(logits.repeat(draws, 1), by_seed + by_index))
    for token_id, probability in enumerate(warped.softmax(-1)[0].tolist()):
        assert counts[token_id] / draws == pytest.approx(probability, abs=0.03 * (probability > 0))


def test_a_choice_is_the_same_alone_and_in_a_batch_of_other_options():
    options = [
        {"temperature": 0, "logprobs": 3},
        {"top_k": 3, "logprobs": 0},
        {"top_k": 20, "top_p": 0.6, "logit_bias": {5: 2.0, 9: -3.0}},
        {"temperature": 0.4, "min_p": 0.2, "repetition_penalty": 3},
        {"temperature": 0, "presence_penalty": 2, "frequency_penalty": 1},
        {
            "top_p": 0.9,
            "repetition_penalty": 0.5,
            "min_tokens": 9,
            "stop_token_ids": frozenset([7]),
        },
    ]
    transcripts = [transcript(2, 99, seed, **each) for seed, each in enumerate(options)]
    for logits in torch.randn(30, len(options), 50, generator=torch.Generator().manual_seed(0)):
        # Copies, which work out their penalties afresh.
        fresh = [replace(each, token_ids=list(each.token_ids)) for each in transcripts]
        alone = [sample(logits[at, None].clone(), [each])[0] for at, each in enumerate(fresh)]
        assert sample(logits, transcripts) == alone
        for each, token in zip(transcripts, alone, strict=True):
            each.append(*token)


@pytest.mark.parametrize("top_k", [0, 1, 40])
@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.95, 0.9999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # the second has many ties
def test_top_p_keeps_what_a_sort_would(top_k, top_p, dtype, monkeypatch):
    logits = torch.randn(16, 3000, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    logits *= torch.arange(16)[:, None]  # from flat to peaked
    warped = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    probabilities, order = warped.softmax(1).double().sort(descending=True, stable=True)
    before = (probabilities.cumsum(1) - probabilities) / probabilities.sum(1, keepdim=True)
    options, as_on_gpu = [transcript(1, top_k=top_k, top_p=top_p).sampling] * 16, logits.clone()
    apply_filters(logits, options)
    emulate_gpu(monkeypatch)
    apply_filters(as_on_gpu, options)
    assert torch.equal(logits, as_on_gpu)
    is_kept = logits.isfinite().gather(1, order)
    is_clear = (before - top_p).abs() > 1e-6 * top_p
    assert torch.equal(is_kept[is_clear], (before < top_p)[is_clear])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_top_p_fails_only_the_sequence_whose_logits_are_not_finite(poison):
    logits = torch.tensor([[0, poison, 0], [0, 0, 9.0]])
    spoilt, sound = sample(logits, [transcript(1, top_p=0.5) for _ in logits])
    assert "not finite" in str(spoilt)
    assert sound.token_id == 2


def test_draws_across_groups_of_tokens_follow_their_probabilities():
    """Rare tokens together count for as much as they should, and no seed favours any."""
    logits, draws = torch.zeros(700), 6000
    logits[[3, 300, 301, 699]] = torch.tensor([6.0, 5.0, 4.0, 5.5])
    transcripts = [transcript(1, seed=seed - 3000) for seed in range(draws)]
    token_ids = torch.tensor(
        [each.token_id for each in sample(logits.repeat(draws, 1), transcripts)]
    )
    expected = draws * logits.softmax(0)
    chi_square = ((token_ids.bincount(minlength=700) - expected) ** 2 / expected).sum()
    assert 699 - 150 < chi_square < 699 + 150  # four standard deviations


def test_a_large_batch_launches_no_more_than_a_small_one_and_sorts_nothing(tiny, monkeypatch):
    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            names.append(str(operation))
            return operation(*args, **kwargs or {})

    emulate_gpu(monkeypatch)
    vocabulary = Checkpoint(tiny("llava")).vocabulary
    spec = GrammarSpec(lark_source("start: /[a-z]+/"), 1000, "request")
    everything = {"top_p": 0.9, "min_p": 0.01, "logprobs": 2, "logit_bias": {70: 1.0}}
    everything |= {"repetition_penalty": 1.1, "frequency_penalty": 1, "min_tokens": 2}
    by_size = {}
    for size in (2, 256):
        transcripts = [transcript(3, 9, at, top_k=at % 2 * 5, **everything) for at in range(size)]
        for each in transcripts:
            each.grammar = Grammar(vocabulary, spec)
        logits = torch.randn(size, vocabulary.vocab_size)
        by_size[size] = names = []
        with Launches():
            tokens = sample(logits, transcripts)
        assert all(vocabulary.decode_bytes([each.token_id]).islower() for each in tokens)
    assert by_size[2] == by_size[256]
    assert not [name for name in names if "sort" in name]


def test_counts_kept_between_steps_equal_those_read_afresh():
    """Transcripts come and go, and a newcomer takes the slot of one that has ended."""
    rng, counts, running = random.Random(0), TokenCounts(), []
    options = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    for _ in range(200):
        running = [each for each in running if rng.random() > 0.05]
        if len(running) < 6:
            running.append(each := transcript(rng.randrange(1, 30), 1000, **options))
            each.token_ids[:] = rng.choices(range(50), k=len(each))
        batch = rng.sample(running, rng.randint(1, len(running)))
        logits = torch.randn(len(batch), 50)
        expected = logits.clone()
        for scores, each in zip(expected, batch, strict=True):
            seen = list(set(each.token_ids))
            scores[seen] *= torch.where(scores[seen] < 0, 1.3, 1 / 1.3)
            for token_id, times in Counter(each.token_ids[each.prompt_length :]).items():
                scores[token_id] -= 0.5 + 0.2 * times
        penalise(logits, batch, counts)
        torch.testing.assert_close(logits, expected)
        for each in batch:
            each.append(rng.randrange(50))


def test_compiled_top_p_draws_the_same_tokens_at_any_batch_size(monkeypatch):
    if DEVICE.type == "cpu":
        emulate_gpu(monkeypatch, with_inductor=IS_EMULATED)
    forbid_plain_fallback(monkeypatch)
    logits = torch.randn(40, 5000, device=DEVICE)
    batches = [
        [transcript(1, seed=seed, top_p=0.9, top_k=top_k) for seed in range(count)]
        for count in (1, 2, 40)
        for top_k in (0, 50)
    ]
    expected = [sample(logits[: len(each)].clone(), each) for each in batches]
    compile_top_p(5000, DEVICE)
    assert [sample(logits[: len(each)].clone(), each) for each in batches] == expected


def test_a_token_past_the_vocabulary_never_reaches_the_next_sequence():
    biased, plain = (
        Transcript([0], 1, SamplingParams(max_tokens=1, seed=0, logit_bias=bias), frozenset())
        for bias in ({9: 100}, {})
    )
    with pytest.raises(IndexError, match="token 9"):
        sample(torch.zeros(2, 8), [biased, plain])
