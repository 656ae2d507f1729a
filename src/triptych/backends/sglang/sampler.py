"""Our sampler, run inside SGLang's scheduler, so that sampling means the same on both back ends.

SGLang's own repetition penalty skips the prompt, and its seeds need a slower deterministic mode.
"""

import json
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor
from torch import Tensor

from triptych.engine.sampler import NOT_FINITE, sample
from triptych.engine.transcript import Transcript
from triptych.sampling import Sampling


def generation_options(transcript: Transcript) -> dict[str, Any]:
    """SGLang is greedy and never stops early. `Sampler` leaves it one token to choose."""
    return {
        "custom_logit_processor": Sampler.to_str(),
        "sampling_params": {
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": True,
            "max_new_tokens": transcript.sampling.max_tokens - transcript.generated,
            "custom_params": {
                "token_ids": list(transcript.token_ids),
                "prompt_length": transcript.prompt_length,
                "sampling": json.dumps(transcript.sampling.as_dict()),
                "eos_token_ids": list(transcript.eos_token_ids),
            },
        },
    }


class Sampler(CustomLogitProcessor):  # type: ignore[misc]
    def __call__(self, logits: Tensor, custom_param_list: list[dict[str, Any]]) -> Tensor:
        chosen = sample(logits, [_transcript(params) for params in custom_param_list])
        for params, token_id in zip(custom_param_list, chosen, strict=True):
            if token_id is None:
                status = HTTPStatus.INTERNAL_SERVER_ERROR
                params["__req__"].to_finish = FINISH_ABORT(NOT_FINITE, status)
        indices = torch.tensor([token_id or 0 for token_id in chosen], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, indices[:, None], 1)


def _transcript(params: dict[str, Any]) -> Transcript:
    """Follows the request's own tokens: SGLang also samples after chunks, and discards those."""
    if "transcript" not in params:
        params["transcript"] = Transcript(
            list(params["token_ids"]),
            params["prompt_length"],
            Sampling(**json.loads(params["sampling"])),
            frozenset(params["eos_token_ids"]),
        )
    transcript: Transcript = params["transcript"]
    for token_id in params["__req__"].output_ids[len(transcript) - len(params["token_ids"]) :]:
        transcript.append(token_id)
    return transcript
