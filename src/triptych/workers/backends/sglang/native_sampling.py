"""Hands a request's sampling to SGLang's own sampler, for `--sglang-sampler native`."""

import json
from typing import Any

from triptych.errors import Abandoned, InvalidRequest
from triptych.runner.sampling.transcript import Logprobs
from triptych.structured_output.grammar import GrammarSpec
from triptych.workers.backends.interface import GenerationJob

MOST_REPETITION_PENALTY = 2
LEAST_LOGPROB = -9999.0  # for a token that is ruled out, since JSON has no infinity


def generation_options(job: GenerationJob) -> dict[str, Any]:
    """SGLang never stops early by itself: our transcript decides where an answer ends."""
    transcript = job.transcript
    sampling, grammar = transcript.sampling, transcript.grammar
    if sampling.repetition_penalty > MOST_REPETITION_PENALTY:
        raise InvalidRequest(
            f"repetition_penalty must be at most {MOST_REPETITION_PENALTY} under "
            "--sglang-sampler native"
        )
    if grammar and job.generated:
        # SGLang would take the answer so far for the prompt, and begin the format again.
        raise Abandoned("under --sglang-sampler native, an answer with a format cannot be resumed")
    return {
        "return_logprob": sampling.logprobs is not None,
        "top_logprobs_num": sampling.logprobs or 0,
        "sampling_params": {
            "temperature": sampling.temperature if sampling.top_p else 0,
            "top_p": sampling.top_p or 1,
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,
            "sampling_seed": sampling.seed,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": {str(key): bias for key, bias in sampling.logit_bias.items()} or None,
            "ebnf": _as_lark(grammar.spec) if grammar else None,
            "ignore_eos": True,
            "stop_token_ids": sorted(transcript.eos_token_ids | transcript.stop_token_ids),
            "min_new_tokens": max(0, sampling.min_tokens - len(job.generated)),
            "max_new_tokens": sampling.max_tokens - len(job.generated),
        },
    }


def read_logprobs(meta_info: dict[str, Any], start: int) -> dict[int, Logprobs]:
    """The log probabilities of an output's tokens from `start` on, by their index."""
    chosen = meta_info.get("output_token_logprobs") or []
    likeliest = meta_info.get("output_top_logprobs") or []
    by_index = {}
    for index in range(start, len(chosen)):
        entries = [chosen[index], *(likeliest[index] if likeliest else ())]
        by_index[index] = [(token_id, max(value, LEAST_LOGPROB)) for value, token_id, _ in entries]
    return by_index


def _as_lark(spec: GrammarSpec) -> str:
    """The format as one text, with any JSON schema written into it."""
    rules, *named = json.loads(spec.source)["grammars"]
    text: str = rules["lark_grammar"]
    for grammar in named:
        text = text.replace(f"@{grammar['name']}", f"%json {json.dumps(grammar['json_schema'])}")
    return text
