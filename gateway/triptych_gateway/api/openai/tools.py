"""Tools and their calls, as an OpenAI chat request writes them."""

from typing import Any, Literal

from pydantic import Field

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych_gateway.api.json_body import JsonObject
from triptych_gateway.api.openai import unsupported
from triptych_gateway.api.openai.output_format import as_written

TOOL_MODES = {
    "auto": pb.TOOL_MODE_AUTO,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}


class ChatFunction(JsonObject):
    """What a tool is called, what it does and what it takes."""

    unsupported = unsupported.IN_TOOL

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(JsonObject):
    """An entry of `tools`. With only a name, it is also the `tool_choice` that forces that tool."""

    unsupported = unsupported.IN_TOOL

    type: Literal["function"] = "function"
    function: ChatFunction

    def to_message(self) -> pb.Tool:
        function = self.function
        return pb.Tool(
            name=function.name,
            description=function.description or "",
            parameters=as_written(function.parameters) if function.parameters else "",
            strict=bool(function.strict),
        )


class CalledFunction(JsonObject):
    """The name and the arguments of an earlier call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(JsonObject):
    """An entry of an assistant's `tool_calls`."""

    id: str = ""
    type: Literal["function"] | None = None
    function: CalledFunction

    def to_message(self) -> pb.ToolCall:
        arguments = self.function.arguments
        text = as_written(arguments) if isinstance(arguments, dict) else arguments
        return pb.ToolCall(id=self.id, name=self.function.name, arguments=text or "")


class AllowedTools(JsonObject):
    """A rule for some of the tools, which rules out the others."""

    mode: Literal["auto", "required"]
    tools: list[ChatTool] = Field(fail_fast=True)


class ChatAllowedTools(JsonObject):
    """The `tool_choice` that holds such a rule."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ChatToolChoice = Literal["auto", "none", "required"] | ChatTool | ChatAllowedTools


def choose_tools(
    offered: list[ChatTool], choice: ChatToolChoice | None
) -> tuple[list[pb.Tool], pb.ToolChoice]:
    tools = [tool.to_message() for tool in offered]
    if isinstance(choice, ChatTool):
        return tools, pb.ToolChoice(function=choice.function.name)
    if isinstance(choice, ChatAllowedTools):
        rule = choice.allowed_tools
        return only_allowed(tools, {each.function.name for each in rule.tools}, rule.mode)
    return tools, pb.ToolChoice(mode=TOOL_MODES[choice or "auto"])


def only_allowed(
    tools: list[pb.Tool], names: set[str], mode: str
) -> tuple[list[pb.Tool], pb.ToolChoice]:
    if unknown := names - {tool.name for tool in tools}:
        raise InvalidRequest(f"tool_choice allows {min(unknown)[:200]!r}, which is not a tool")
    return [tool for tool in tools if tool.name in names], pb.ToolChoice(mode=TOOL_MODES[mode])
