"""The messages of an OpenAI chat request.

Each part writes itself into its place in a protobuf message. A part may be hundreds of megabytes,
and one that was built apart would be copied twice at each level, with the GIL held.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.data_urls import as_url
from triptych.settings import MOST_PDF_DPI
from triptych_gateway.api.json_body import JsonObject, Shorthand, text_as_list
from triptych_gateway.api.openai import unsupported
from triptych_gateway.api.openai.media_parts import BARE_URL, AudioPart, InlineAudioPart, VideoPart
from triptych_gateway.api.openai.tools import ChatToolCall

DETAILS = {
    "auto": pb.IMAGE_DETAIL_UNSPECIFIED,
    "low": pb.IMAGE_DETAIL_LOW,
    "high": pb.IMAGE_DETAIL_HIGH,
    "original": pb.IMAGE_DETAIL_HIGH,
}


class ImageUrl(JsonObject):
    """Where an image is, and how closely to read it."""

    unsupported = unsupported.IN_IMAGE

    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class TextPart(JsonObject):
    """A piece of text in a message."""

    type: Literal["text"]
    text: str

    def write_to(self, part: pb.Part) -> None:
        part.text = self.text


class RefusalPart(JsonObject):
    """What an earlier answer said in refusing, which to a template is its text."""

    type: Literal["refusal"]
    refusal: str

    def write_to(self, part: pb.Part) -> None:
        part.text = self.refusal


class ImagePart(JsonObject):
    """An image in a message."""

    unsupported = unsupported.IN_IMAGE

    type: Literal["image_url"] = "image_url"
    image_url: Annotated[ImageUrl, BARE_URL]
    detail: Literal["auto", "low", "high", "original"] | None = None  # often put here by mistake

    def write_to(self, part: pb.Part) -> None:
        part.image.url = self.image_url.url
        part.image.detail = DETAILS[self.image_url.detail or self.detail or "auto"]


class EmbeddingsPart(JsonObject):
    """An embedding file in a message, under vLLM's name. There it is a pickle, which we refuse."""

    type: Literal["image_embeds"]
    image_embeds: str

    def write_to(self, part: pb.Part) -> None:
        # In base64: a ZIP or a pickle, unless the zeros of a safetensors header's length follow.
        if self.image_embeds.startswith(("UEsD", "gA")) and self.image_embeds[8:10] != "AA":
            raise InvalidRequest("image_embeds must be safetensors, not what torch.save writes")
        part.image.url = f"data:;base64,{self.image_embeds}"


class File(JsonObject):
    """Where a document is, and which of its pages to read. Its content says what kind it is."""

    unsupported = unsupported.IN_FILE
    easily_mistyped = ("pages", "text_layer")

    file_data: str | None = None
    file_url: str | None = None
    pages: str | StrictInt | None = None
    dpi: int | None = Field(None, gt=0, le=MOST_PDF_DPI)
    detail: Literal["auto", "low", "high", "original"] | None = None
    text_layer: bool | None = None

    def write_to(self, part: pb.Part) -> None:
        source = self.file_data or self.file_url
        if not source or (self.file_data and self.file_url):
            raise InvalidRequest("a file needs either `file_data` or `file_url`")
        part.document.url = as_url(source) if self.file_data else source
        part.document.pages = "" if self.pages is None else str(self.pages)
        part.document.text_layer = bool(self.text_layer)
        part.document.dpi = self.dpi or 0
        part.document.detail = DETAILS[self.detail or "auto"]


class FilePart(JsonObject):
    """A document in a message."""

    unsupported = unsupported.BESIDE_FILE

    type: Literal["file"]
    file: File

    def write_to(self, part: pb.Part) -> None:
        self.file.write_to(part)


ContentPart = Annotated[
    TextPart
    | RefusalPart
    | ImagePart
    | EmbeddingsPart
    | FilePart
    | VideoPart
    | AudioPart
    | InlineAudioPart,
    Field(discriminator="type"),
    Shorthand(lambda text: {"type": "text", "text": text}),
]


class ChatMessage(JsonObject):
    """One turn of a conversation. Its content may be one string or a list of parts."""

    unsupported = unsupported.IN_MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    # It is null in an assistant's turn that had no text, as OpenAI's SDKs write that.
    content: Annotated[list[ContentPart], Field(fail_fast=True), text_as_list("text")] | None = None
    tool_calls: list[ChatToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # some servers put an object here, which their clients send back

    def to_message(self) -> pb.Message:
        message = pb.Message(role=pb.Role.Value(f"ROLE_{self.role.upper()}"))
        message.tool_call_id = self.tool_call_id or ""
        message.tool_calls.extend(call.to_message() for call in self.tool_calls or ())
        reasoning = self.reasoning_content or self.reasoning
        if self.role == "assistant" and isinstance(reasoning, str):
            message.reasoning = reasoning
        for part in self.content or ():
            part.write_to(message.parts.add())
        if self.refusal:
            message.parts.add().text = self.refusal
        return message
