"""Tools and their calls, as an OpenAI chat request writes them."""

from typing import Any, Literal

from triptych import v1 as pb
from triptych_gateway.api.json_body import JsonObject
from triptych_gateway.api.openai.output_format import as_written

TOOL_MODES = {
    "auto": pb.TOOL_MODE_AUTO,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}


class ChatFunction(JsonObject):
    """What a tool is called, what it does and what it takes."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(JsonObject):
    """An entry of `tools`. With only a name, it is also the `tool_choice` that forces that tool."""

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


def tool_choice_message(choice: str | ChatTool | None) -> pb.ToolChoice:
    if isinstance(choice, ChatTool):
        return pb.ToolChoice(function=choice.function.name)
    return pb.ToolChoice(mode=TOOL_MODES[choice or "auto"])
