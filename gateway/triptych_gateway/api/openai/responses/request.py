"""Reads a Responses request. An option that we cannot honour is refused, never ignored."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.protocol.processor_options import read_processor_options
from triptych.settings import Limits
from triptych_gateway.api.json_body import JsonObject, Shorthand
from triptych_gateway.api.openai.common_options import CHAT_OPTIONS, CommonOptions
from triptych_gateway.api.openai.output_format import as_written
from triptych_gateway.api.openai.responses.items import InputItem, ItemReference
from triptych_gateway.api.openai.responses.recent_items import RecentItems
from triptych_gateway.api.openai.responses.tools import (
    ModeChoice,
    ResponsesChoice,
    ResponsesTool,
    choose_tools,
)
from triptych_gateway.api.openai.sampling_fields import Effort, Int32
from triptych_gateway.request.generation import GenerationRequest

LOGPROBS = "message.output_text.logprobs"


class TextFormat(JsonObject):
    """The form that the answer's text must have."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    body: dict[str, Any] | None = Field(None, alias="schema")

    def to_format(self) -> pb.OutputFormat | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return pb.OutputFormat(json_object=True)
        if self.body is None:
            raise InvalidRequest("text.format needs a schema")
        return pb.OutputFormat(json_schema=as_written(self.body))


class TextOptions(JsonObject):
    """A request's `text`."""

    unsupported: ClassVar[dict[str, list[Any]]] = {"verbosity": ["medium"]}

    format: TextFormat | None = None


class ReasoningOptions(JsonObject):
    """A request's `reasoning`."""

    unsupported: ClassVar[dict[str, list[Any]]] = {
        "context": ["auto"],
        "experimental": [{}],
        "mode": ["standard"],
    }

    effort: Effort | None = None


def _name_reference(item: object) -> object:
    """A reference may leave out its `type`, and would then be refused as a faulty message."""
    if isinstance(item, dict) and "id" in item and not (item.get("type") or item.get("role")):
        return item | {"type": "item_reference"}
    return item


class ResponsesRequest(CommonOptions):
    """The body of a request to `/v1/responses`."""

    unsupported = CHAT_OPTIONS | {
        "background": [False],
        "context_management": [[]],
        "conversation": [],
        "image": [{}],
        "previous_response_id": [],
        "prompt": [],
        "truncation": ["disabled"],
    }
    easily_mistyped = (*CommonOptions.easily_mistyped, "max_output_tokens", "instructions")

    input: Annotated[
        list[Annotated[InputItem, BeforeValidator(_name_reference)]],
        Field(fail_fast=True),
        Shorthand(lambda text: [{"role": "user", "content": text}]),
    ]
    instructions: str | None = None
    max_output_tokens: Int32 | None = None
    tools: Annotated[list[ResponsesTool], Field(fail_fast=True)] | None = None
    tool_choice: ResponsesChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = Field(None, fail_fast=True)
    store: bool | None = None
    metadata: dict[str, str] | None = None

    def to_request(self, recent: RecentItems) -> GenerationRequest:
        if LOGPROBS in (self.include or ()):
            raise InvalidRequest(f"include: `{LOGPROBS}` is not supported; use chat completions")
        messages = []
        if self.instructions:
            parts = [pb.Part(text=self.instructions)]
            messages.append(pb.Message(role=pb.ROLE_SYSTEM, parts=parts))
        references = [item.id for item in self.input if isinstance(item, ItemReference)]
        if len(set(references)) < len(references):  # or a small body could stand for gigabytes
            raise InvalidRequest("input refers to one item twice")
        for item in self.input:
            found = recent.find(item.id) if isinstance(item, ItemReference) else item
            found.write_to(messages)
        tools, tool_choice = choose_tools(self.tools or [], self.tool_choice)
        form = self.text.format.to_format() if self.text and self.text.format else None
        effort = self.reasoning.effort if self.reasoning else None
        return GenerationRequest(
            messages=messages,
            sampling=self.sampling(self.max_output_tokens, form),
            model=self.model or "",
            cache_salt=self.cache_salt or "",
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            may_retract_calls=not self.stream,
            separate_reasoning=True,
            reasoning_effort=effort or "",
            thinking_token_budget=self.thinking_token_budget,
            mm_processor_kwargs=read_processor_options(self.mm_processor_kwargs),
            chat_template_kwargs=self.template_options(),
        )

    def echo(self) -> dict[str, Any]:
        """The options that a response repeats."""
        plain = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p"}
        choice = self.tool_choice or ModeChoice(type="auto")
        text = self.text.model_dump(by_alias=True, exclude_none=True) if self.text else {}
        return {name: getattr(self, name) for name in sorted(plain)} | {
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": self.reasoning.model_dump() if self.reasoning else None,
            "text": {"format": {"type": "text"}} | text,
            "tool_choice": choice.type
            if isinstance(choice, ModeChoice)
            else choice.model_dump(exclude_none=True),
            "tools": [tool.model_dump() for tool in self.tools or ()],
        }


def read_responses_request(
    recent: RecentItems, body: bytes, limits: Limits
) -> tuple[ResponsesRequest, GenerationRequest]:
    options = ResponsesRequest.read(body, limits)
    # The response needs only the options, and the images would stay in memory with it.
    return options.model_copy(update={"input": []}), options.to_request(recent)
