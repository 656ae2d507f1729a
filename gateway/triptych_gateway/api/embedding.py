"""What `/embed` and the `Embed` call are asked to encode."""

from typing import Any

from pydantic import GetJsonSchemaHandler, model_validator

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.protocol.processor_options import read_processor_options
from triptych.settings import Limits
from triptych_gateway.api.json_body import JsonObject
from triptych_gateway.api.openai.media_parts import AudioPart, InlineAudioPart, VideoPart
from triptych_gateway.api.openai.messages import ImagePart

Embeddable = pb.Image | pb.Video | pb.Audio

PARTS: dict[str, type[ImagePart | VideoPart | AudioPart | InlineAudioPart]] = {
    "image_url": ImagePart,
    "video_url": VideoPart,
    "audio_url": AudioPart,
    "input_audio": InlineAudioPart,
}


class EmbedBody(JsonObject):
    """The body of `/embed`: a content part, whose `type` may be left out, and how to read it."""

    part: ImagePart | VideoPart | AudioPart | InlineAudioPart
    mm_processor_kwargs: dict[str, Any] | None = None
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _find_the_part(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kinds = [kind for name, kind in PARTS.items() if given.get(name) is not None]
        if len(kinds) != 1:
            raise InvalidRequest(f"the body needs exactly one of {', '.join(PARTS)}")
        return given | {"part": kinds[0].model_validate(given)}

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        """The part's fields are the body's own."""
        described = handler.resolve_ref_schema(handler(schema))
        if part := described["properties"].pop("part", None):
            described |= {"anyOf": part["anyOf"], "required": []}
        return described


def read_embed_body(body: bytes, limits: Limits) -> tuple[Embeddable, pb.ProcessorOptions, str]:
    embed, part = EmbedBody.read(body, limits), pb.Part()
    embed.part.write_to(part)
    return embeddable_in(part), read_processor_options(embed.mm_processor_kwargs), embed.model or ""


def embeddable_in(message: pb.EmbedRequest | pb.Part) -> Embeddable:
    fields: dict[Any, Embeddable] = {
        "image": message.image,
        "video": message.video,
        "audio": message.audio,
    }
    given = [value for name, value in fields.items() if message.HasField(name)]
    if len(given) != 1:
        raise InvalidRequest("give exactly one of an image, a video and audio")
    return given[0]
