"""The tools of a Responses request, and the choice among them."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from triptych import v1 as pb
from triptych_gateway.api.json_body import JsonObject, Shorthand, only_types
from triptych_gateway.api.openai import unsupported
from triptych_gateway.api.openai.output_format import as_written
from triptych_gateway.api.openai.tools import TOOL_MODES, only_allowed


class ResponsesFunction(JsonObject):
    """A function that the model may call."""

    unsupported = unsupported.IN_TOOL
    wrappers = ("function",)  # where a chat request has these fields

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def to_tool(self, namespace: str | None = None, preface: str | None = None) -> pb.Tool:
        return pb.Tool(
            name=qualified_name(namespace, self.name),
            description="\n\n".join(filter(None, [preface, self.description])),
            parameters=as_written(self.parameters) if self.parameters else "",
            strict=bool(self.strict),
        )


class ResponsesNamespace(JsonObject):
    """A group of functions. Chat templates know no groups, so each is offered as `group.name`."""

    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=128)
    description: str | None = None
    tools: list[Annotated[ResponsesFunction, only_types("function")]] = Field(fail_fast=True)


ResponsesTool = Annotated[
    ResponsesFunction | ResponsesNamespace,
    Field(discriminator="type"),
    only_types("function", "namespace"),
]


class ModeChoice(JsonObject):
    """A rule for all of the tools. It comes as a bare string."""

    type: Literal["auto", "none", "required"]


class FunctionChoice(JsonObject):
    """The one function that must be called."""

    type: Literal["function"]
    name: str
    namespace: str | None = None


class AllowedToolsChoice(JsonObject):
    """A rule for some of the tools, which rules out the others."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Annotated[FunctionChoice, only_types("function")]] = Field(fail_fast=True)


ResponsesChoice = Annotated[
    ModeChoice | FunctionChoice | AllowedToolsChoice,
    Field(discriminator="type"),
    only_types(*TOOL_MODES, "function", "allowed_tools"),
    Shorthand(lambda kind: {"type": kind}),
]


def qualified_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def namespaced_names(offered: list[ResponsesTool]) -> dict[str, dict[str, str]]:
    """For each name that the model sees in a namespace, the two fields that the client expects."""
    return {
        qualified_name(group.name, function.name): {"namespace": group.name, "name": function.name}
        for group in offered
        if isinstance(group, ResponsesNamespace)
        for function in group.tools
    }


def _flatten(offered: list[ResponsesTool]) -> Iterator[pb.Tool]:
    for tool in offered:
        if isinstance(tool, ResponsesFunction):
            yield tool.to_tool()
            continue
        # The group's description is given once. Repeated, it could multiply a body's size.
        for index, function in enumerate(tool.tools):
            yield function.to_tool(tool.name, preface=None if index else tool.description)


def choose_tools(
    offered: list[ResponsesTool], choice: ResponsesChoice | None
) -> tuple[list[pb.Tool], pb.ToolChoice]:
    tools = list(_flatten(offered))
    if isinstance(choice, FunctionChoice):
        return tools, pb.ToolChoice(function=qualified_name(choice.namespace, choice.name))
    if isinstance(choice, AllowedToolsChoice):
        allowed = {qualified_name(each.namespace, each.name) for each in choice.tools}
        return only_allowed(tools, allowed, choice.mode)
    return tools, pb.ToolChoice(mode=TOOL_MODES[choice.type]) if choice else pb.ToolChoice()
