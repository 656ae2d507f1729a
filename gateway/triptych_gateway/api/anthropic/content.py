"""The turns of a Messages request, and the blocks that they are made of."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from triptych import v1 as pb
from triptych_gateway.api.anthropic.signatures import reasoning_in
from triptych_gateway.api.json_body import JsonObject, only_types, text_as_list
from triptych_gateway.api.openai.output_format import as_written
from triptych_gateway.api.turns import current_turn, end_paragraph

FAILURE_MARK = "Error: "  # chat templates have no other way to say that a call failed


class TextBlock(JsonObject):
    """A piece of text."""

    type: Literal["text"]
    text: str

    def write_to(self, message: pb.Message) -> None:
        message.parts.add().text = self.text


class Base64Source(JsonObject):
    """A file. Its content says what kind it is, so `media_type` is not read."""

    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(JsonObject):
    """Where a file is."""

    type: Literal["url"]
    url: str


Source = Annotated[
    Base64Source | UrlSource, Field(discriminator="type"), only_types("base64", "url")
]


class ImageBlock(JsonObject):
    """An image, in a message or in a tool's result."""

    unsupported: ClassVar[dict[str, list[Any]]] = {
        "transformations": [{}, {"oversized_image": "downsize"}]
    }

    type: Literal["image"]
    source: Source

    def write_to(self, message: pb.Message) -> None:
        message.parts.add().image.url = self.source.url


class DocumentBlock(JsonObject):
    """A PDF, in a message or in a tool's result."""

    unsupported: ClassVar[dict[str, list[Any]]] = {"citations": [{}, {"enabled": False}]}

    type: Literal["document"]
    source: Source
    title: str | None = None
    context: str | None = None

    def write_to(self, message: pb.Message) -> None:
        for text in filter(None, (self.title, self.context)):
            message.parts.add().text = f"{text}\n"
        message.parts.add().document.url = self.source.url


class ThinkingBlock(JsonObject):
    """The reasoning of an earlier answer."""

    type: Literal["thinking"]
    thinking: str
    signature: str | None = None

    def write_to(self, message: pb.Message) -> None:
        message.reasoning += self.thinking or reasoning_in(self.signature or "")


class ToolUseBlock(JsonObject):
    """A call that an earlier answer made."""

    unsupported: ClassVar[dict[str, list[Any]]] = {"toolset_name": []}

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def write_to(self, message: pb.Message) -> None:
        message.tool_calls.add(id=self.id, name=self.name, arguments=as_written(self.input))


ResultBlock = Annotated[
    TextBlock | ImageBlock | DocumentBlock,
    Field(discriminator="type"),
    only_types("text", "image", "document"),
]


class ToolResultBlock(JsonObject):
    """The result of a call. It comes in a user's message, but is a turn of its own."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[ResultBlock], Field(fail_fast=True), text_as_list("text")] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def to_message(self) -> pb.Message:
        message = pb.Message(role=pb.ROLE_TOOL, tool_call_id=self.tool_use_id)
        if self.is_error or self.status == "failed":
            message.parts.add().text = FAILURE_MARK
        for block in self.content or ():
            block.write_to(message)
        return message


SystemBlocks = Annotated[
    list[Annotated[TextBlock, only_types("text")]], Field(fail_fast=True), text_as_list("text")
]
UserBlock = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ToolResultBlock,
    Field(discriminator="type"),
    only_types("text", "image", "document", "tool_result"),
]
AssistantBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock,
    Field(discriminator="type"),
    only_types("text", "thinking", "tool_use"),
]


class SystemTurn(JsonObject):
    """Instructions for the model."""

    role: Literal["system"]
    content: SystemBlocks


class UserTurn(JsonObject):
    """What the person says, and the results of calls."""

    role: Literal["user"]
    content: Annotated[list[UserBlock], Field(min_length=1, fail_fast=True), text_as_list("text")]


class AssistantTurn(JsonObject):
    """An earlier answer, or the beginning of this one."""

    role: Literal["assistant"]
    content: Annotated[list[AssistantBlock], Field(fail_fast=True), text_as_list("text")]


AnthropicTurn = Annotated[SystemTurn | UserTurn | AssistantTurn, Field(discriminator="role")]


def to_messages(turns: list[AnthropicTurn]) -> list[pb.Message]:
    """In this API, messages in a row from one speaker are one turn."""
    messages: list[pb.Message] = []
    for turn in turns:
        role = pb.Role.Value(f"ROLE_{turn.role.upper()}")
        for index, block in enumerate(turn.content):
            if isinstance(block, ToolResultBlock):
                messages.append(block.to_message())
                continue
            message = current_turn(messages, role)
            if index == 0 and isinstance(block, TextBlock):
                end_paragraph(message)
            block.write_to(message)
    return messages
