"""Asks SGLang for what it knows of a prompt itself: its pooled state, or its log probabilities."""

import math
from typing import Any

from triptych.errors import TriptychError
from triptych.models.pooling import Pooling
from triptych.runner.sampling.transcript import Token
from triptych.workers.backends.interface import GenerationJob

PROMPT_LOGPROBS: dict[str, Any] = {"return_logprob": True, "logprob_start_len": 0}


def pooling_options(pooling: Pooling) -> dict[str, Any]:
    if pooling.score_token_ids:
        return {"return_logprob": True, "token_ids_logprob": list(pooling.score_token_ids)}
    return {"return_hidden_states": "last"}


def pooled_values(pooling: Pooling, meta_info: dict[str, Any]) -> list[float]:
    if pooling.score_token_ids:
        [(yes, no)] = meta_info["output_token_ids_logprobs"]
        return [yes[0] - no[0]]
    return list(meta_info["hidden_states"])


def scored_tokens(job: GenerationJob, meta_info: dict[str, Any]) -> list[Token]:
    """The prompt's tokens after its first. SGLang gives each as its logprob, id and text."""
    own, token_ids = meta_info["input_token_logprobs"][1:], job.prompt.token_ids[1:]
    likeliest = (
        meta_info["input_top_logprobs"][1:] if job.sampling.prompt_logprobs else [[]] * len(own)
    )
    if [each[1] for each in own] != token_ids or not all(math.isfinite(each[0]) for each in own):
        raise TriptychError("SGLang did not give a log probability for each token of the prompt")
    return [
        Token(entry[1], index, None, [(each[1], each[0]) for each in (entry, *others)])
        for index, (entry, others) in enumerate(zip(own, likeliest, strict=True), 1)
    ]
