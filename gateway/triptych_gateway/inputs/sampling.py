"""Completes a request's sampling options, once for each of its answers."""

from typing import cast

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.checkpoint import Checkpoint
from triptych.multimodal.item import MediaItem
from triptych.protocol.prompts import check_can_score
from triptych.protocol.sampling import PREDICTION_CHARACTERS, complete_sampling
from triptych.settings import Limits
from triptych.structured_output.compiling import grammar_spec
from triptych.structured_output.grammar import Grammar, GrammarSpec
from triptych_gateway.outputs.confidence import ALTERNATIVES
from triptych_gateway.request.generation import GenerationRequest


def samplings_for(
    request: GenerationRequest,
    prompt: pb.Prompt,
    items: list[MediaItem],
    context_tokens: int,
    checkpoint: Checkpoint,
    limits: Limits,
) -> list[pb.Sampling]:
    """They differ only in their seeds. It blocks while it compiles a format."""
    prompt_tokens = len(prompt.token_ids)
    first = complete_sampling(request.sampling, checkpoint, prompt_tokens, context_tokens, limits)
    if request.field_confidence:
        first.logprobs = max(first.logprobs, min(ALTERNATIVES, limits.max_logprobs))
    check_can_score(prompt, first)
    _fit_response(first, prompt_tokens, request, limits)
    texts = filter(None, [first.prediction, *(item.text_layer for item in items)])
    first.prediction = "\n".join(texts)[:PREDICTION_CHARACTERS]
    if first.HasField("format"):
        grammar_of(first, checkpoint, limits).allowed()  # refuses a bad one before any worker runs
    samplings = [pb.Sampling() for _ in range(request.n)]
    for index, sampling in enumerate(samplings):
        sampling.CopyFrom(first)
        sampling.seed = _wrap_to_int64(first.seed + index)
    return samplings


def grammar_of(sampling: pb.Sampling, checkpoint: Checkpoint, limits: Limits) -> Grammar:
    """For a sampling that has a format."""
    spec = cast(GrammarSpec, grammar_spec(sampling, checkpoint, limits))
    return Grammar(checkpoint.vocabulary, spec)


def _fit_response(
    sampling: pb.Sampling, prompt_tokens: int, request: GenerationRequest, limits: Limits
) -> None:
    """Bounds what the gateway may have to hold for a client. An unset max_tokens is lowered."""
    answers = request.n * request.prompts_in_all
    share = limits.max_response_tokens // answers
    if sampling.HasField("prompt_logprobs"):
        share -= prompt_tokens * (1 + sampling.prompt_logprobs)
    longest = share // (1 + sampling.logprobs)
    if not request.sampling.HasField("max_tokens"):
        sampling.max_tokens = min(sampling.max_tokens, max(longest, sampling.min_tokens, 1))
    if sampling.max_tokens > longest:
        raise InvalidRequest(
            f"{answers} answers of {sampling.max_tokens} tokens, with {sampling.logprobs} "
            f"alternatives for each, are over the limit of {limits.max_response_tokens} "
            "(--max-response-tokens)"
        )


def _wrap_to_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
