"""Our sampler, run inside SGLang's scheduler, so that sampling means the same on both back ends.

SGLang's own repetition penalty skips the prompt, and its seeds need a slower deterministic mode.
"""

import base64
import json
from functools import cache
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor
from torch import Tensor

from triptych import v1 as pb
from triptych.errors import InvalidRequest, TriptychError
from triptych.models.checkpoint import Checkpoint
from triptych.runner.sampling.sampler import sample
from triptych.runner.sampling.token_counts import TokenCounts
from triptych.runner.sampling.transcript import Logprobs, SampledToken, Transcript
from triptych.structured_output.grammar import GrammarSpec
from triptych.workers.backends.interface import GenerationJob

# In an output's `meta_info`: (index, logprobs) for each token sampled here.
LOGPROBS = "triptych_logprobs"
# The `err_type` of our own aborts, which tells them from a failed hand-off.
SAMPLER_ERROR = "TriptychSamplerError"

_checkpoint = cache(Checkpoint)
# One for each of SGLang's scheduler processes, which may make a new `Sampler` at any step.
_TOKEN_COUNTS = TokenCounts()


def prepare_sampler(model_folder: str) -> None:
    """Call this as the scheduler starts, or its first request would hold it up for seconds."""
    _checkpoint(model_folder).vocabulary  # noqa: B018 (built when it is first read)


def generation_options(job: GenerationJob, model_folder: str) -> dict[str, Any]:
    """The options that hand a request's sampling over to `Sampler`.

    SGLang itself is greedy and never stops early, and `Sampler` leaves it one token to choose.
    """
    request = pb.DecodeRequest(
        prompt=job.prompt, sampling=job.sampling, generated_token_ids=job.generated
    )
    grammar = job.transcript.grammar
    return {
        "custom_logit_processor": Sampler.to_str(),
        "sampling_params": {
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": True,
            "max_new_tokens": job.sampling.max_tokens - len(job.generated),
            "custom_params": {
                "model": model_folder,
                "request": base64.b64encode(request.SerializeToString()).decode(),
                "grammar": json.dumps(grammar.spec) if grammar else "",
            },
        },
    }


def read_logprobs(meta_info: dict[str, Any], start: int) -> dict[int, Logprobs]:
    """The log probabilities of an output's tokens from `start` on, by their index."""
    return dict(filter(None, meta_info.get(LOGPROBS, [])[max(0, start - 1) :]))


class Sampler(CustomLogitProcessor):  # type: ignore[misc]
    """A logit processor that samples with our own code, and leaves only that token to choose."""

    def __call__(self, logits: Tensor, custom_param_list: list[dict[str, Any]]) -> Tensor:
        transcripts = [_transcript(params) for params in custom_param_list]
        choices = sample(logits, transcripts, _TOKEN_COUNTS)
        token_ids = [
            0 if transcript.finish else _apply(choice, params["__req__"])
            for choice, transcript, params in zip(
                choices, transcripts, custom_param_list, strict=True
            )
        ]
        indices = torch.tensor(token_ids, device=logits.device)
        return torch.zeros_like(logits).scatter_(1, indices[:, None], 1)


def _transcript(params: dict[str, Any]) -> Transcript:
    """The request's transcript, brought up to date with SGLang's output.

    It follows the output and not our samples, because SGLang also samples after each chunk of a
    prompt, and discards those.
    """
    if "job" not in params:
        request = pb.DecodeRequest.FromString(base64.b64decode(params["request"]))
        generated = list(request.generated_token_ids)
        checkpoint = _checkpoint(params["model"])
        spec = GrammarSpec(*json.loads(params["grammar"])) if params["grammar"] else None
        params["job"] = GenerationJob.from_checked(
            request.prompt, generated, request.sampling, spec, checkpoint
        )
    job: GenerationJob = params["job"]
    seen = job.transcript.generated - len(job.generated)
    for token_id in params["__req__"].output_ids[seen:]:
        if not job.transcript.finish:  # SGLang runs on until the worker's abort reaches it
            job.transcript.append(token_id)
    return job.transcript


def _apply(choice: SampledToken | TriptychError, request: Any) -> int:
    """Record a sample's logprobs or its error on SGLang's request, and return its token id."""
    if isinstance(choice, TriptychError):
        by_caller = isinstance(choice, InvalidRequest)
        status = HTTPStatus.BAD_REQUEST if by_caller else HTTPStatus.INTERNAL_SERVER_ERROR
        request.to_finish = FINISH_ABORT(str(choice), status, SAMPLER_ERROR)
        return 0
    if choice.logprobs:
        index = len(request.output_ids)
        # On decode, the first token is prefill's, and so is its entry.
        request.customized_info = request.customized_info or {LOGPROBS: [None] * index}
        request.customized_info[LOGPROBS][index:] = [(index, choice.logprobs)]
    return choice.token_id
