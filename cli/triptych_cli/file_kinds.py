"""Tells videos and audio by their names, for the commands that are not told which a file is."""

import re
from pathlib import PurePath
from typing import Literal

from triptych.client.conversation import is_url

TimedKind = Literal["video", "audio"]

VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".webm",
    ".mkv",
    ".avi",
    ".ts",
    ".mts",
    ".m2ts",
    ".mpg",
    ".mpeg",
    ".vob",
    ".3gp",
)
AUDIO_SUFFIXES = (
    ".wav",
    ".mp3",
    ".flac",
    ".opus",
    ".ogg",
    ".oga",
    ".m4a",
    ".weba",
    ".mka",
    ".aac",
    ".aif",
    ".aiff",
    ".amr",
)


def timed_kind(source: str) -> TimedKind | None:
    """By the suffix of a path or a URL, or the media type of a data: URL."""
    name = source.lower()
    suffix = PurePath(re.split("[?#]", name)[0] if is_url(name) else name).suffix
    if name.startswith("data:video/") or suffix in VIDEO_SUFFIXES:
        return "video"
    if name.startswith("data:audio/") or suffix in AUDIO_SUFFIXES:
        return "audio"
    return None
