"""The content parts that hold video and audio: vLLM's two, and OpenAI's `input_audio`."""

from typing import Annotated, Literal

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.data_urls import as_url
from triptych_gateway.api.json_body import JsonObject, Shorthand
from triptych_gateway.api.openai import unsupported

RAW_PCM = "raw PCM is not supported; send it as WAV"


class MediaUrl(JsonObject):
    """Where a video or audio is."""

    unsupported = unsupported.IN_MEDIA

    url: str


BARE_URL = Shorthand(lambda url: {"url": url})
UrlOrBare = Annotated[MediaUrl, BARE_URL]


class VideoPart(JsonObject):
    """A video in a message."""

    unsupported = unsupported.IN_MEDIA

    type: Literal["video_url"] = "video_url"
    video_url: UrlOrBare

    def write_to(self, part: pb.Part) -> None:
        part.video.url = self.video_url.url


class AudioPart(JsonObject):
    """Audio in a message, by its URL."""

    unsupported = unsupported.IN_MEDIA

    type: Literal["audio_url"] = "audio_url"
    audio_url: UrlOrBare

    def write_to(self, part: pb.Part) -> None:
        part.audio.url = self.audio_url.url


class AudioData(JsonObject):
    """An audio file in base64. Its content says what kind it is, so `format` may be left out."""

    unsupported = unsupported.IN_MEDIA

    data: str
    format: str | None = None

    def write_to(self, part: pb.Part) -> None:
        if self.format and self.format.startswith("pcm"):
            raise InvalidRequest(RAW_PCM)
        part.audio.url = as_url(self.data)


class InlineAudioPart(JsonObject):
    """Audio in a message, by its content."""

    unsupported = unsupported.IN_MEDIA

    type: Literal["input_audio"] = "input_audio"
    input_audio: AudioData

    def write_to(self, part: pb.Part) -> None:
        self.input_audio.write_to(part)
