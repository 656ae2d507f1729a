"""Checks a request's tools, and which of them the model may or must call."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.json_text import load_json
from triptych.settings import Limits
from triptych_gateway.outputs.markup import TOOL_NAME
from triptych_gateway.request.generation import GenerationRequest

NO_PARAMETERS = '{"type": "object", "properties": {}, "additionalProperties": false}'


@dataclass(frozen=True)
class CheckedTool:
    """One of a request's tools, with its schema read."""

    message: pb.Tool
    schema: dict[str, Any]

    def for_template(self) -> dict[str, Any]:
        """The tool as OpenAI's API writes it, which is what chat templates take."""
        function: dict[str, Any] = {"name": self.message.name}
        if self.message.description:
            function["description"] = self.message.description
        function["parameters"] = self.schema or {"type": "object", "properties": {}}
        return {"type": "function", "function": function}

    def for_grammar(self, is_forced: bool) -> pb.Tool:
        if not (is_forced or self.message.strict):
            return pb.Tool(name=self.message.name)
        parameters = self.message.parameters if self.schema else NO_PARAMETERS
        if self.schema and "type" not in self.schema:
            # Into the text, since reading and writing it again could round its numbers.
            parameters = parameters.replace("{", '{"type": "object", ', 1)
        return pb.Tool(name=self.message.name, parameters=parameters, strict=True)


@dataclass(frozen=True)
class Toolbox:
    """The tools that the model is told of, and what its calls must keep to."""

    tools: list[CheckedTool]
    forced_name: str = ""
    requires_call: bool = False

    @classmethod
    def read(cls, request: GenerationRequest, limits: Limits) -> "Toolbox":
        tools = [_check_tool(tool, limits) for tool in request.tools]
        names = Counter(tool.name for tool in request.tools)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise InvalidRequest(f"two tools are named {repeated[0]}")
        choice = request.tool_choice
        if choice.HasField("function"):
            if choice.function not in names:
                raise InvalidRequest(
                    f"tool_choice names {choice.function[:128]!r}, which is no tool"
                )
            return cls(tools, choice.function, requires_call=True)
        if choice.mode not in pb.ToolMode.values():
            raise InvalidRequest("tool_choice has no known mode")
        if choice.mode == pb.TOOL_MODE_REQUIRED and not tools:
            raise InvalidRequest("tool_choice requires a call, but there are no tools")
        offered = [] if choice.mode == pb.TOOL_MODE_NONE else tools
        return cls(offered, requires_call=choice.mode == pb.TOOL_MODE_REQUIRED)

    @property
    def constrains_calls(self) -> bool:
        return self.requires_call or any(tool.message.strict for tool in self.tools)

    def for_grammar(self) -> list[pb.Tool]:
        return [
            tool.for_grammar(self.requires_call)
            for tool in self.tools
            if self.forced_name in ("", tool.message.name)
        ]


def check_tool_name(name: str) -> None:
    """Templates join a name to their own markup, so one with < or > could make a control token."""
    if not TOOL_NAME.fullmatch(name):
        raise InvalidRequest(
            f"the tool name {name[:128]!r} must be 1 to 128 letters, digits and _ - . :"
        )


def load_object(text: str, what: str, limits: Limits) -> dict[str, Any]:
    """Read a field that holds a JSON object, or is empty."""
    value = load_json(text, what, limits) if text.strip() else {}
    if not isinstance(value, dict):
        raise InvalidRequest(f"{what} must be a JSON object")
    return value


def _check_tool(tool: pb.Tool, limits: Limits) -> CheckedTool:
    check_tool_name(tool.name)
    schema = load_object(tool.parameters, f"the parameters of {tool.name}", limits)
    if schema.get("type", "object") != "object":
        raise InvalidRequest(f'the parameters of {tool.name} must have "type": "object"')
    return CheckedTool(tool, schema)
