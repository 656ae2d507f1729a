"""The options of a chat request that the Responses and Messages APIs take too."""

from typing import Any

from triptych import v1 as pb
from triptych_gateway.api.openai import unsupported
from triptych_gateway.api.openai.chat_request import SAMPLING, ChatRequest
from triptych_gateway.api.openai.output_format import as_written
from triptych_gateway.api.openai.sampling_fields import SamplingFields

COMMON_SAMPLING = tuple(set(SAMPLING) - {"max_tokens"})  # each API has its own name for that
WITHOUT_EFFECT = ("stream_options", "prediction")  # on an answer
# Any other option of a chat request is refused, unless the API declares a field of that name.
CHAT_OPTIONS: dict[str, list[Any]] = {
    **{name: [] for name in ChatRequest.model_fields if name not in WITHOUT_EFFECT},
    **unsupported.IN_REQUEST,
    "field_confidence": [False],
    "logprobs": [False],
    "n": [1],
    "repetition_detection": [{}],
    "separate_reasoning": [True],
    "skip_special_tokens": [True],
    "top_logprobs": [0],
    "vllm_xargs": [{}],
}


class CommonOptions(SamplingFields):
    """The fields that have the same name and meaning as in a chat request."""

    wrappers = ChatRequest.wrappers
    easily_mistyped = COMMON_SAMPLING

    def sampling(self, max_tokens: int | None, form: pb.OutputFormat | None) -> pb.Sampling:
        options = {name: getattr(self, name) for name in COMMON_SAMPLING}
        return pb.Sampling(max_tokens=max_tokens, format=form, **options)

    def template_options(self, thinks: bool = False) -> str:
        """The request's own variables override `thinks`."""
        options = {"enable_thinking": True} if thinks else {}
        options |= self.chat_template_kwargs or {}
        return as_written(options) if options else ""
