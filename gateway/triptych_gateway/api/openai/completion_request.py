"""Reads the body of `/v1/completions`: prompts that the model carries on, with no chat template."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.settings import Limits
from triptych_gateway.api.json_body import Shorthand
from triptych_gateway.api.openai.chat_request import (
    SAMPLING,
    ChatRequest,
    RepetitionOptions,
    StreamOptions,
)
from triptych_gateway.api.openai.common_options import CHAT_OPTIONS
from triptych_gateway.api.openai.output_format import FormatFields
from triptych_gateway.api.openai.sampling_fields import Int32, SamplingFields
from triptych_gateway.request.generation import GenerationRequest
from triptych_gateway.retrieval import check_count

DEFAULT_MAX_TOKENS = 16  # OpenAI's

Prompt = str | Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**32)]], Field(fail_fast=True)]


def _as_several(given: Any) -> Any:
    is_several = isinstance(given, list) and not (given and isinstance(given[0], int))
    return given if is_several else [given]


Prompts = Annotated[
    list[Prompt],
    Field(fail_fast=True),
    BeforeValidator(_as_several, json_schema_input_type=Prompt | list[Prompt]),
]


class CompletionRequest(FormatFields, SamplingFields):
    """OpenAI's fields, and vLLM's further ones."""

    unsupported = CHAT_OPTIONS | {"suffix": [""], "prompt_embeds": []}
    wrappers = ChatRequest.wrappers
    easily_mistyped = (*SAMPLING, "prompt_logprobs")

    prompt: Prompts
    stream_options: StreamOptions | None = None
    n: Int32 | None = None
    stop: Annotated[list[str], Field(fail_fast=True), Shorthand(lambda text: [text])] | None = None
    max_tokens: Int32 | None = DEFAULT_MAX_TOKENS
    echo: bool | None = None
    logprobs: Int32 | None = None
    prompt_logprobs: Int32 | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    repetition_detection: RepetitionOptions | None = None

    @property
    def only_echoes(self) -> bool:
        """The stages then still draw one token, which its client is not told of."""
        return bool(self.echo) and self.max_tokens == 0

    def to_requests(self, limits: Limits) -> list[GenerationRequest]:
        check_count("prompts", count := len(self.prompt), limits.max_inputs)
        if self.chat_template_kwargs or self.thinking_token_budget is not None:
            raise InvalidRequest("a completion has no chat template, and so no options for one")
        sampling = self._sampling()
        return [
            GenerationRequest(
                messages=[],
                sampling=sampling,
                raw_prompt=self._raw(prompt),
                label=f"prompt {index}" if count > 1 else "",
                prompts_in_all=count,
                model=self.model or "",
                stop_strings=self.stop or (),
                n=1 if self.n is None else self.n,
                cache_salt=self.cache_salt or "",
                skip_special_tokens=self.skip_special_tokens is not False,
                repetition_detection=pb.RepetitionDetection(
                    **dict(self.repetition_detection or {})
                ),
            )
            for index, prompt in enumerate(self.prompt)
        ]

    def _sampling(self) -> pb.Sampling:
        options = {name: getattr(self, name) for name in (*SAMPLING, "logprobs")}
        options |= {"max_tokens": 1} if self.only_echoes else {}
        wanted = [self.prompt_logprobs, self.logprobs if self.echo else None]
        if any(each is not None and each < 0 for each in wanted):
            raise InvalidRequest("logprobs and prompt_logprobs must be at least 0")
        options["prompt_logprobs"] = max(
            (each for each in wanted if each is not None), default=None
        )
        return pb.Sampling(format=self.output_format(), **options)

    def _raw(self, prompt: Prompt) -> pb.RawPrompt:
        if isinstance(prompt, str):
            return pb.RawPrompt(text=prompt, add_special_tokens=self.add_special_tokens)
        return pb.RawPrompt(token_ids=prompt, add_special_tokens=False)


def read_completion_request(
    body: bytes, limits: Limits
) -> tuple[CompletionRequest, list[GenerationRequest]]:
    completion = CompletionRequest.read(body, limits)
    return completion, completion.to_requests(limits)
