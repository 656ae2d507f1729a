"""The tools of a Responses request, and the choice among them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych_gateway.api.json_body import JsonObject, only_types
from triptych_gateway.api.openai.output_format import as_written

MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


class ResponsesFunction(JsonObject):
    """A function that the model may call."""

    unsupported: ClassVar[dict[str, list[Any]]] = {
        "allowed_callers": [["direct"]],
        "async": [False],
        "defer_loading": [False],
    }
    wrappers = ("function",)  # where a chat request has these fields

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def to_tool(self) -> pb.Tool:
        schema = as_written(self.parameters) if self.parameters else ""
        return pb.Tool(
            name=self.name,
            description=self.description or "",
            parameters=schema,
            strict=bool(self.strict),
        )


ResponsesTool = Annotated[ResponsesFunction, only_types("function")]


class ModeChoice(JsonObject):
    """A rule for all of the tools. It comes as a bare string."""

    type: Literal["auto", "none", "required"]


class FunctionChoice(JsonObject):
    """The one function that must be called."""

    type: Literal["function"]
    name: str


class AllowedToolsChoice(JsonObject):
    """A rule for some of the tools, which rules out the others."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Annotated[FunctionChoice, only_types("function")]] = Field(fail_fast=True)


ResponsesChoice = Annotated[
    ModeChoice | FunctionChoice | AllowedToolsChoice,
    Field(discriminator="type"),
    only_types(*MODES, "function", "allowed_tools"),
    BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given),
]


def choose_tools(
    functions: list[ResponsesFunction], choice: ResponsesChoice | None
) -> tuple[list[pb.Tool], pb.ToolChoice]:
    tools = [function.to_tool() for function in functions]
    if isinstance(choice, FunctionChoice):
        return tools, pb.ToolChoice(function=choice.name)
    if isinstance(choice, AllowedToolsChoice):
        allowed = {each.name for each in choice.tools}
        if unknown := allowed - {tool.name for tool in tools}:
            raise InvalidRequest(f"tool_choice allows {min(unknown)[:200]!r}, which is not a tool")
        tools = [tool for tool in tools if tool.name in allowed]
        return tools, pb.ToolChoice(mode=MODES[choice.mode])
    return tools, pb.ToolChoice(mode=MODES[choice.type]) if choice else pb.ToolChoice()
