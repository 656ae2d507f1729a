"""The fields that every dialect's request takes under the same names."""

from typing import Annotated, Any, Literal

from pydantic import Field

from triptych_gateway.api.json_body import JsonObject

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
TokenId = Annotated[int, Field(ge=0, lt=2**32)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class SamplingFields(JsonObject):
    """The model's name, the sampling options, and the template's and processor's options."""

    model: str | None = None
    stream: bool | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    stop_token_ids: list[TokenId] | None = Field(None, fail_fast=True)
    thinking_token_budget: Int32 | None = None
    min_tokens: Int32 | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: Int32 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[TokenId, float] | None = None
