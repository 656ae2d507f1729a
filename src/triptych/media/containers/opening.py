"""Opens a user's bytes with FFmpeg, as one of a few formats and with no way to other files."""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from triptych.errors import InvalidRequest
from triptych.media.containers import matroska, mp4, streams

Track = TypeVar("Track", bound=Stream)

# The demuxers that may run, with their formats' names. Others, as for playlists, open more files.
FILMS = {
    "mov": "MP4, MOV",
    "matroska": "WebM, MKV",
    "avi": "AVI",
    "mpegts": "MPEG-TS",
    "mpeg": "MPEG-PS",
}
VIDEO_FORMATS = FILMS | {"gif": "GIF"}
AUDIO_FORMATS = {
    "wav": "WAV",
    "mp3": "MP3",
    "flac": "FLAC",
    "ogg": "Ogg",
    "aac": "AAC",
    "aiff": "AIFF",
    "amr": "AMR",
} | FILMS
# FFmpeg reads what there is of a file that was cut short, and reports nothing.
CHECKS: dict[bytes, Callable[[bytes], None]] = {
    rb"....(ftyp|moov|mdat|wide|free|skip)": mp4.check,
    rb"\x1a\x45\xdf\xa3": matroska.check,
    rb"(RIFF|RF64)....WAVE": streams.check_wav,
    rb"RIFF....AVI ": streams.check_avi,
    rb"ID3|\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]": streams.check_mp3,
    rb"OggS": streams.check_ogg,
    rb"GIF8": streams.check_gif,
}
# What users are likely to send instead, so that the refusal can name it.
LOOKALIKES = {
    rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|\[playlist\]|(<\?xml[^>]*>\s*)?<MPD)": "a playlist",
    rb"\s*<(!DOCTYPE|!doctype|html)": "a web page",
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP": "an image",
    rb"FLV\x01": "an FLV file",
    rb"RIFF....WAVE": "a WAV file",
}


def open_container(file: io.BytesIO, formats: Mapping[str, str]) -> InputContainer:
    if not (data := file.getvalue()):
        raise InvalidRequest("it is empty")
    for signature, check in CHECKS.items():
        if re.match(signature, data, re.DOTALL):
            check(data)
    options = {
        "format_whitelist": ",".join(formats),
        "protocol_whitelist": "none",
        "enable_drefs": "0",
    }
    try:
        container = av.open(file, "r", container_options=options, metadata_errors="ignore")
    except av.FFmpegError:
        names = " or ".join(", ".join(formats.values()).rsplit(", ", 1))
        for signature, kind in LOOKALIKES.items():
            if re.match(signature, data, re.DOTALL):
                raise InvalidRequest(f"it is {kind}, but it must be {names}") from None
        cause = f"its format is unknown: it must be {names}. Or it is truncated or damaged"
        raise InvalidRequest(cause) from None
    if "mov" in container.format.name:
        _check_index(container, len(data))
    return container


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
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
