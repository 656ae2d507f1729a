"""The options of a chat request that the Responses and Messages APIs take too."""

from typing import Annotated, Any

from pydantic import Field

from triptych import v1 as pb
from triptych_gateway.api.json_body import CheckedText, JsonObject
from triptych_gateway.api.openai import unsupported
from triptych_gateway.api.openai.chat_request import SAMPLING, ChatRequest, Int32, TokenId
from triptych_gateway.api.openai.output_format import as_written

COMMON_SAMPLING = tuple(set(SAMPLING) - {"max_tokens"})  # each API has its own name for that
# Any other option of a chat request is refused, unless the API declares a field of that name.
CHAT_OPTIONS: dict[str, list[Any]] = {
    **{name: [] for name in ChatRequest.model_fields if name != "stream_options"},
    **unsupported.IN_REQUEST,
    "logprobs": [False],
    "n": [1],
    "separate_reasoning": [True],
    "skip_special_tokens": [True],
    "top_logprobs": [0],
}


class CommonOptions(JsonObject):
    """The fields that have the same name and meaning as in a chat request."""

    wrappers = ChatRequest.wrappers
    easily_mistyped = COMMON_SAMPLING

    model: CheckedText | None = None
    stream: bool | None = None
    cache_salt: CheckedText | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stop_token_ids: list[TokenId] | None = Field(None, fail_fast=True)
    min_tokens: Int32 | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[TokenId, float] | None = None

    def sampling(self, max_tokens: int | None, form: pb.OutputFormat | None) -> pb.Sampling:
        options = {name: getattr(self, name) for name in COMMON_SAMPLING}
        return pb.Sampling(max_tokens=max_tokens, format=form, **options)

    def template_options(self, thinking: bool | None) -> str:
        """`None` leaves thinking to the template. The request's own variables override it."""
        options = {} if thinking is None else {"enable_thinking": thinking}
        options |= self.chat_template_kwargs or {}
        return as_written(options) if options else ""
