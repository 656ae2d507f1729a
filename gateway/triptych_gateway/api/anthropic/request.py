"""Reads a Messages request. An option that we cannot honour is refused, never ignored."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.protocol.processor_options import read_processor_options
from triptych.settings import Limits
from triptych_gateway.api.anthropic.content import (
    AnthropicTurn,
    SystemBlocks,
    SystemTurn,
    TextBlock,
    to_messages,
)
from triptych_gateway.api.json_body import JsonObject, only_types
from triptych_gateway.api.openai import unsupported
from triptych_gateway.api.openai.common_options import CHAT_OPTIONS, CommonOptions
from triptych_gateway.api.openai.output_format import as_written
from triptych_gateway.api.openai.sampling_fields import Effort, Int32
from triptych_gateway.request.generation import GenerationRequest

MODES = {"auto": pb.TOOL_MODE_AUTO, "any": pb.TOOL_MODE_REQUIRED, "none": pb.TOOL_MODE_NONE}
# Claude Code begins with this line for Anthropic's servers. It changes with every turn, and would
# leave no prefix to reuse.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
KEEP_ALL_THINKING = [
    {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    for keep in ("all", {"type": "all"})
]


class AnthropicTool(JsonObject):
    """A tool that the client describes and runs."""

    unsupported = unsupported.IN_TOOL | {"input_examples": [[]]}

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def to_tool(self) -> pb.Tool:
        schema = as_written(self.input_schema)
        return pb.Tool(
            name=self.name,
            description=self.description or "",
            parameters=schema,
            strict=bool(self.strict),
        )


CustomTool = Annotated[AnthropicTool, only_types("custom", default="custom")]


class AnthropicToolChoice(JsonObject):
    """Which tools the model may or must call."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def to_choice(self) -> pb.ToolChoice:
        if self.type != "tool":
            return pb.ToolChoice(mode=MODES[self.type])
        if not self.name:
            raise InvalidRequest("a tool_choice of type `tool` needs a name")
        return pb.ToolChoice(function=self.name)


class ThinkingOptions(JsonObject):
    """Whether the model reasons first, and for how long."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Int32 | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] | None = None


class SchemaFormat(JsonObject):
    """The JSON schema that the answer's text must follow."""

    type: Literal["json_schema"]
    body: dict[str, Any] = Field(alias="schema")


class OutputConfig(JsonObject):
    """A request's `output_config`."""

    unsupported: ClassVar[dict[str, list[Any]]] = {"task_budget": []}

    format: SchemaFormat | None = None
    effort: Effort | None = None


class MessagesRequest(CommonOptions):
    """The body of a request to `/v1/messages`, or to count its tokens."""

    unsupported = CHAT_OPTIONS | {
        "compaction": [],
        "container": [],
        "context_management": [{}, {"edits": []}, *KEEP_ALL_THINKING],
        "fallbacks": [[]],
        "mcp_servers": [[]],
        "resumption": [],
        "thread": [],
    }
    easily_mistyped = (*CommonOptions.easily_mistyped, "max_tokens", "stop_sequences")

    messages: list[AnthropicTurn] = Field(min_length=1, fail_fast=True)
    system: SystemBlocks | None = None
    max_tokens: Int32 | None = None
    stop_sequences: list[str] | None = Field(None, fail_fast=True)
    tools: Annotated[list[CustomTool], Field(fail_fast=True)] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Annotated[ThinkingOptions, only_types("enabled", "adaptive", "disabled")] | None = (
        None
    )
    speed: str | None = None  # changes nothing, but would be taken for a misspelt `seed`
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None  # the earlier place of output_config.format

    @property
    def hides_thinking(self) -> bool:
        return bool(self.thinking and self.thinking.display == "omitted")

    def to_request(self) -> GenerationRequest:
        messages = self._conversation()
        choice = self.tool_choice or AnthropicToolChoice(type="auto")
        thinks = bool(self.thinking and self.thinking.type != "disabled")
        effort = self.output_config.effort if self.output_config and thinks else None
        budget = self.thinking.budget_tokens if self.thinking else None
        return GenerationRequest(
            messages=messages,
            sampling=self.sampling(self.max_tokens, self._format()),
            model=self.model or "",
            stop_strings=self.stop_sequences or (),
            cache_salt=self.cache_salt or "",
            tools=[tool.to_tool() for tool in self.tools or ()],
            tool_choice=choice.to_choice(),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            may_retract_calls=not self.stream,
            thinks_by_default=False,
            separate_reasoning=True,
            reasoning_effort="none" if self.thinking and not thinks else effort or "",
            thinking_token_budget=self.thinking_token_budget if budget is None else budget,
            mm_processor_kwargs=read_processor_options(self.mm_processor_kwargs),
            chat_template_kwargs=self.template_options(thinks),
            continue_final_message=bool(messages) and messages[-1].role == pb.ROLE_ASSISTANT,
        )

    def _conversation(self) -> list[pb.Message]:
        texts = (BILLING_HEADER.sub("", block.text) for block in self.system or ())
        system = [TextBlock(type="text", text=text) for text in texts if text]
        messages = to_messages([SystemTurn(role="system", content=system), *self.messages])
        empty_prefill = pb.Message(role=pb.ROLE_ASSISTANT, parts=[pb.Part(text="")])
        return messages[:-1] if messages[-1:] == [empty_prefill] else messages

    def _format(self) -> pb.OutputFormat | None:
        configured = self.output_config.format if self.output_config else None
        if configured and self.output_format:
            raise InvalidRequest("give output_config.format or output_format, not both")
        form = configured or self.output_format
        return pb.OutputFormat(json_schema=as_written(form.body)) if form else None


def read_messages_request(body: bytes, limits: Limits) -> tuple[MessagesRequest, GenerationRequest]:
    options = MessagesRequest.read(body, limits)
    # The response needs only the options, and the images would stay in memory with it.
    return options.model_copy(update={"messages": []}), options.to_request()
