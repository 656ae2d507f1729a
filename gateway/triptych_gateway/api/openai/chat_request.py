"""Reads an OpenAI chat request. An option that we cannot honour is refused, never ignored."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.protocol.processor_options import read_processor_options
from triptych.protocol.sampling import OTHER_FIELDS
from triptych.settings import Limits
from triptych_gateway.api.json_body import JsonObject, Shorthand, text_as_list
from triptych_gateway.api.openai import unsupported
from triptych_gateway.api.openai.messages import ChatMessage, TextPart
from triptych_gateway.api.openai.output_format import FormatFields, as_written
from triptych_gateway.api.openai.sampling_fields import Effort, Int32, SamplingFields
from triptych_gateway.api.openai.tools import ChatTool, ChatToolChoice, choose_tools
from triptych_gateway.request.generation import GenerationRequest

# These have the same name and meaning in the `Sampling` message.
SAMPLING = tuple(set(pb.Sampling.DESCRIPTOR.fields_by_name) - {*OTHER_FIELDS, "logprobs"})


class StreamOptions(JsonObject):
    """What a stream carries besides the answer."""

    include_usage: bool | None = None


class PredictedContent(JsonObject):
    """Text that the answer is likely to copy."""

    type: Literal["content"] = "content"
    content: Annotated[list[TextPart], Field(fail_fast=True), text_as_list("text")]


class RepetitionOptions(JsonObject):
    """What counts as a loop, as in the `RepetitionDetection` message."""

    model_config = ConfigDict(extra="forbid")

    max_pattern_size: Int32 = 0
    min_pattern_size: Int32 = 0
    min_count: Int32 = 0


class VllmExtras(JsonObject):
    """Options for vLLM's plug-ins. Any that we do not know would change the answer."""

    model_config = ConfigDict(extra="forbid")

    no_repeat_ngram_size: Int32 | None = None
    debug: bool | None = None  # which MinerU's client sends with it


class ChatRequest(FormatFields, SamplingFields):
    """The body of a chat completion: OpenAI's fields, and vLLM's further sampling options."""

    unsupported = unsupported.IN_REQUEST
    # Client libraries unwrap these, so one that arrives was written into the body by mistake.
    wrappers = ("extra_body", "generation_config", "model_kwargs", "sampling_params")
    easily_mistyped = (
        *SAMPLING,
        "max_completion_tokens",
        "response_format",
        "structured_outputs",
        "cache_salt",
        "tool_choice",
        "parallel_tool_calls",
        "chat_template_kwargs",
        "mm_processor_kwargs",
        "reasoning_effort",
        "thinking_token_budget",
        "repetition_detection",
        "field_confidence",
    )

    messages: list[ChatMessage] = Field(fail_fast=True)
    stream_options: StreamOptions | None = None
    progress_id: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,64}$")
    n: Int32 | None = None
    stop: Annotated[list[str], Field(fail_fast=True), Shorthand(lambda text: [text])] | None = None
    max_completion_tokens: Int32 | None = None
    max_tokens: Int32 | None = None
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None
    tools: list[ChatTool] | None = Field(None, fail_fast=True)
    tool_choice: ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    separate_reasoning: bool | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None  # some servers read it here, and not in the next field
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    skip_special_tokens: bool | None = None
    prediction: PredictedContent | None = None
    repetition_detection: RepetitionOptions | None = None
    field_confidence: bool | None = None
    vllm_xargs: VllmExtras | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def to_request(self) -> GenerationRequest:
        options = {name: getattr(self, name) for name in SAMPLING}
        if self.vllm_xargs and self.no_repeat_ngram_size is None:
            options["no_repeat_ngram_size"] = self.vllm_xargs.no_repeat_ngram_size
        sampling = pb.Sampling(format=self.output_format(), **options)
        if self.prediction:
            sampling.prediction = "".join(part.text for part in self.prediction.content)
        if self.max_completion_tokens is not None:
            sampling.max_tokens = self.max_completion_tokens
        if self.logprobs:
            sampling.logprobs = self.top_logprobs or 0
        elif self.top_logprobs:
            raise InvalidRequest('top_logprobs needs "logprobs": true')
        tools, tool_choice = choose_tools(self.tools or [], self.tool_choice)
        return GenerationRequest(
            messages=[message.to_message() for message in self.messages],
            sampling=sampling,
            model=self.model or "",
            stop_strings=self.stop or (),
            n=1 if self.n is None else self.n,
            cache_salt=self.cache_salt or "",
            progress_id=self.progress_id or "",
            may_retract_calls=not self.stream,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            separate_reasoning=self.separate_reasoning,
            reasoning_effort=self.reasoning_effort or "",
            thinking_token_budget=self.thinking_token_budget,
            chat_template_kwargs=self._template_variables(),
            continue_final_message=bool(self.continue_final_message),
            add_generation_prompt=self.add_generation_prompt,
            skip_special_tokens=self.skip_special_tokens is not False,
            mm_processor_kwargs=read_processor_options(self.mm_processor_kwargs),
            repetition_detection=pb.RepetitionDetection(**dict(self.repetition_detection or {})),
            field_confidence=bool(self.field_confidence),
        )

    def _template_variables(self) -> str:
        variables: dict[str, Any] = {}
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        variables |= self.chat_template_kwargs or {}
        return as_written(variables) if variables else ""


def read_chat_request(body: bytes, limits: Limits) -> tuple[ChatRequest, GenerationRequest]:
    chat = ChatRequest.read(body, limits)
    # The response needs only the options, and the images would stay in memory with it.
    return chat.model_copy(update={"messages": [], "prediction": None}), chat.to_request()
