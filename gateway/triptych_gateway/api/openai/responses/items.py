"""The input items of a Responses request. Each writes itself into the conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych_gateway.api.json_body import JsonObject, only_types, text_as_list
from triptych_gateway.api.openai import unsupported
from triptych_gateway.api.openai.media_parts import RAW_PCM, AudioData
from triptych_gateway.api.openai.messages import DETAILS, File, RefusalPart
from triptych_gateway.api.openai.responses.tools import qualified_name
from triptych_gateway.api.turns import current_turn, end_paragraph

ROLES = {
    "system": pb.ROLE_SYSTEM,
    "developer": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
}


class InputText(JsonObject):
    """A piece of text. An `output_text` is one from an earlier answer."""

    type: Literal["input_text", "output_text"]
    text: str

    def write_to(self, part: pb.Part) -> None:
        part.text = self.text


class InputImage(JsonObject):
    """An image, in a message or in a function's output."""

    unsupported = unsupported.IN_IMAGE | {"file_id": []}

    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] | None = None

    def write_to(self, part: pb.Part) -> None:
        part.image.url = self.image_url
        part.image.detail = DETAILS[self.detail or "auto"]


class InputFile(File):
    """A document, in a message or in a function's output."""

    type: Literal["input_file"]


class InputAudio(JsonObject):
    """Audio, by its URL or as a chat completion gives it."""

    unsupported = unsupported.IN_MEDIA | {"file_id": []}

    type: Literal["input_audio"]
    audio_url: str | None = None
    input_audio: AudioData | None = None
    format: dict[str, Any] | None = None

    def write_to(self, part: pb.Part) -> None:
        if self.format and self.format.get("type") == "audio/pcm":
            raise InvalidRequest(RAW_PCM)
        if self.audio_url and not self.input_audio:
            part.audio.url = self.audio_url
        elif self.input_audio and not self.audio_url:
            self.input_audio.write_to(part)
        else:
            raise InvalidRequest("audio needs either `audio_url` or `input_audio`")


InputPart = Annotated[
    InputText | RefusalPart | InputImage | InputFile | InputAudio,
    Field(discriminator="type"),
    only_types("input_text", "output_text", "refusal", "input_image", "input_file", "input_audio"),
]
InputParts = Annotated[list[InputPart], Field(fail_fast=True), text_as_list("input_text")]


class MessageItem(JsonObject):
    """What one speaker said."""

    unsupported: ClassVar[dict[str, list[Any]]] = {"tool_calls": [[]]}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputParts

    def write_to(self, messages: list[pb.Message]) -> None:
        # One answer may be several items, and some templates insist that speakers take turns.
        message = current_turn(messages, ROLES[self.role])
        end_paragraph(message)
        for part in self.content:
            part.write_to(message.parts.add())


class ReasoningText(JsonObject):
    """A piece of earlier reasoning, or of its summary."""

    text: str


class ReasoningItem(JsonObject):
    """The reasoning of an earlier answer."""

    type: Literal["reasoning"]
    content: list[ReasoningText] | None = Field(None, fail_fast=True)
    summary: list[ReasoningText] | None = Field(None, fail_fast=True)
    encrypted_content: str | None = None

    def write_to(self, messages: list[pb.Message]) -> None:
        if self.encrypted_content and not self.content:
            raise InvalidRequest("`encrypted_content` is from another server, and cannot be read")
        if pieces := self.content or self.summary:
            text = "\n\n".join(piece.text for piece in pieces)
            current_turn(messages, pb.ROLE_ASSISTANT).reasoning += text


class FunctionCallItem(JsonObject):
    """A call that an earlier answer made."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def write_to(self, messages: list[pb.Message]) -> None:
        calls = current_turn(messages, pb.ROLE_ASSISTANT).tool_calls
        name = qualified_name(self.namespace, self.name)
        calls.add(id=self.call_id, name=name, arguments=self.arguments)


class FunctionOutputItem(JsonObject):
    """The result of a call."""

    type: Literal["function_call_output"]
    call_id: str
    output: InputParts

    def write_to(self, messages: list[pb.Message]) -> None:
        messages.append(message := pb.Message(role=pb.ROLE_TOOL, tool_call_id=self.call_id))
        for part in self.output:
            part.write_to(message.parts.add())


class ItemReference(JsonObject):
    """An item of a recent answer, by its id."""

    type: Literal["item_reference"] = "item_reference"
    id: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem
InputItem = Annotated[
    OutputItem | FunctionOutputItem | ItemReference,
    Field(discriminator="type"),
    only_types(
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "item_reference",
        default="message",
    ),
]
