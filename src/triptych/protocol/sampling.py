"""Checks the `Sampling` message, fills in its defaults, and reads it as `SamplingParams`."""

from dataclasses import asdict
from typing import Any

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.protocol.prompts import check_token_ids
from triptych.protocol.sampling_params import SamplingParams
from triptych.settings import Limits
from triptych.structured_output.compiling import check_format
from triptych.structured_output.grammar import ServedModel

# The fields of `Sampling` that are not among `SamplingParams`.
OTHER_FIELDS = ("format", "reasoning_budget", "prediction", "prompt_logprobs")
PREDICTION_CHARACTERS = 2**17  # the rest is dropped, which can only cost speed


def complete_sampling(
    message: pb.Sampling,
    model: ServedModel,
    prompt_tokens: int,
    context_tokens: int,
    limits: Limits,
) -> pb.Sampling:
    """Check a caller's sampling, and fill in the defaults and the seed."""
    for name in ("logit_bias", "stop_token_ids"):
        token_ids = getattr(message, name)
        if len(token_ids) > limits.max_listed_tokens:
            raise InvalidRequest(
                f"{name} has {len(token_ids)} entries, over the limit of "
                f"{limits.max_listed_tokens} (--max-listed-tokens)"
            )
        check_token_ids(token_ids, model.vocabulary_size)
    if message.prompt_logprobs < 0:
        raise InvalidRequest(f"prompt_logprobs must be at least 0, not {message.prompt_logprobs}")
    if (most := max(message.logprobs, message.prompt_logprobs)) > limits.max_logprobs:
        raise InvalidRequest(
            f"{most} logprobs for each token are over the limit of "
            f"{limits.max_logprobs} (--max-logprobs)"
        )
    check_token_ids([message.reasoning_budget.end_token_id], model.vocabulary_size)
    check_format(message, limits)
    chosen = model.sampling_defaults | _set_fields(message)
    params = SamplingParams.resolve(chosen, prompt_tokens, context_tokens)
    others = {each.name: value for each, value in message.ListFields() if each.name in OTHER_FIELDS}
    others["prediction"] = message.prediction[:PREDICTION_CHARACTERS]
    return pb.Sampling(**asdict(params), **others)


def read_sampling(complete: pb.Sampling) -> SamplingParams:
    return SamplingParams(**_set_fields(complete))


def _set_fields(message: pb.Sampling) -> dict[str, Any]:
    """Return the options that the message sets, as keywords of `SamplingParams`."""
    chosen = {
        each.name: value for each, value in message.ListFields() if each.name not in OTHER_FIELDS
    }
    return chosen | {
        "logit_bias": dict(message.logit_bias),
        "stop_token_ids": frozenset(message.stop_token_ids),
    }
