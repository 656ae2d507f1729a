"""The sampler, against transformers' own warpers."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.runners import transcript
from triptych.runner.sampling.sampler import sample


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
