"""Opens a user's bytes with FFmpeg, as one of a few formats and with no way to other files."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from triptych.errors import InvalidRequest
from triptych.media.readers.containers import endings, matroska, mp4, sound

Track = TypeVar("Track", bound=Stream)


@dataclass(frozen=True)
class ContainerFormat:
    """A kind of file. We pick its demuxer, as FFmpeg's own guess could be one for playlists."""

    name: str
    demuxer: str
    signature: bytes  # a regular expression
    check: Callable[[bytes], None] | None = None


MP4 = ContainerFormat("MP4, MOV", "mov", rb"....(ftyp|moov|mdat|wide|free|skip)", mp4.check)
MATROSKA = ContainerFormat("WebM, MKV", "matroska", rb"\x1a\x45\xdf\xa3", matroska.check)
WAV = ContainerFormat("WAV", "wav", rb"(RIFF|RF64)....WAVE", sound.check_wav)
MP3 = ContainerFormat("MP3", "mp3", rb"\0*\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]", sound.check_mp3)
FLAC = ContainerFormat("FLAC", "flac", rb"fLaC")
OGG = ContainerFormat("Ogg", "ogg", rb"OggS", sound.check_ogg)
AAC = ContainerFormat("AAC", "aac", rb"\xff[\xf0\xf1\xf8\xf9]")
AIFF = ContainerFormat("AIFF", "aiff", rb"FORM....AIF")
AMR = ContainerFormat("AMR", "amr", rb"#!AMR")
AVI = ContainerFormat("AVI", "avi", rb"RIFF....AVI ", endings.check_avi)
GIF = ContainerFormat("GIF", "gif", rb"GIF8[79]a", endings.check_gif)
# A camcorder's has four more bytes before each packet.
MPEG_TS = ContainerFormat("MPEG-TS", "mpegts", rb"(G.{187}){2}G|(....G.{187}){2}....G")
MPEG_PS = ContainerFormat("MPEG-PS", "mpeg", rb"\0\0\x01\xba")

# What users are likely to send instead, so that the refusal can name it.
OTHER_SIGNATURES = {
    "a playlist": rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|\[playlist\]|(<\?xml[^>]*>\s*)?<MPD)",
    "a web page": rb"\s*<(!DOCTYPE|!doctype|html)",
    "a picture": rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP",
    "an FLV file": rb"FLV\x01",
    "a Windows Media file": rb"\x30\x26\xb2\x75",
    "an AAC file": AAC.signature,
    "an AIFF file": AIFF.signature,
    "a WAV file": WAV.signature,
    "an MP3 file": MP3.signature,
    "a FLAC file": FLAC.signature,
    "an Ogg file": OGG.signature,
}
SIGNATURE_BYTES = 4096


def checked_format(data: bytes, accepted: Sequence[ContainerFormat]) -> ContainerFormat:
    """The file's format, if it is an accepted one and the file is whole."""
    container_format = identified_format(data, accepted)
    if container_format.check:
        container_format.check(data)
    return container_format


def identified_format(data: bytes, accepted: Sequence[ContainerFormat]) -> ContainerFormat:
    if not data:
        raise InvalidRequest("it is empty")
    opening = bytes(sound.without_id3(data)[:SIGNATURE_BYTES])
    for candidate in accepted:
        if re.match(candidate.signature, opening, re.DOTALL):
            return candidate
    names = " or ".join(", ".join(each.name for each in accepted).rsplit(", ", 1))
    for description, signature in OTHER_SIGNATURES.items():
        if re.match(signature, opening, re.DOTALL):
            raise InvalidRequest(f"it is {description}, but it must be {names}")
    raise InvalidRequest(f"its format is unknown: it must be {names}")


@contextmanager
def open_container(
    data: bytes, container_format: ContainerFormat, *, probe: bool = True
) -> Iterator[InputContainer]:
    """With `probe`, FFmpeg decodes a little of each stream to learn what its header leaves out."""
    options = {"protocol_whitelist": "none", "enable_drefs": "0"}
    if not probe:
        options["codec_whitelist"] = "none"
    try:
        with av.open(
            io.BytesIO(data),
            "r",
            format=container_format.demuxer,
            container_options=options,
            metadata_errors="ignore",
        ) as container:
            if container_format is MP4:
                _check_index(container, len(data))
            yield container
    except av.FFmpegError as error:
        cause = "truncated" if isinstance(error, EOFError) else "damaged"
        raise InvalidRequest(f"it is {cause}: {error.strerror}") from None


def default_track(tracks: Sequence[Track]) -> Track:
    """The one that a player takes."""
    return next((each for each in tracks if each.disposition & Disposition.default), tracks[0])


def _check_index(container: InputContainer, file_bytes: int) -> None:
    """An MP4 file's data may be declared to run to its end, so that only the index shows a cut."""
    for stream in container.streams:
        entries = stream.index_entries
        if entries and entries[-1].pos + entries[-1].size > file_bytes:
            raise InvalidRequest("it is truncated: its index points beyond its end")
