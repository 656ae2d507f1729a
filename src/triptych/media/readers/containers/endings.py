"""Checks that AVI and GIF files reach their ends, since FFmpeg silently reads what there is."""

from triptych.errors import InvalidRequest
from triptych.media.readers.containers.sound import UNKNOWN_WAV_SIZE


def check_avi(data: bytes) -> None:
    declared = int.from_bytes(data[4:8], "little")
    if len(data) < declared < UNKNOWN_WAV_SIZE:
        raise InvalidRequest(f"it is truncated: it has {len(data):,} of its {declared:,} bytes")


def check_gif(data: bytes) -> None:
    """A frame ends with a zero. Some programs leave out the file's own mark after that."""
    if not data.endswith(b"\0") and b"\0;" not in data[-16:]:
        raise InvalidRequest("it is truncated: it ends inside a frame")
