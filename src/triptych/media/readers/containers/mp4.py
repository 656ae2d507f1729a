"""The boxes that MP4, MOV and M4A files are made of."""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from triptych.errors import InvalidRequest
from triptych.media.readers.containers.orientation import Orientation

SELF_CONTAINED = 1  # a data reference's flag


def check(data: bytes) -> None:
    """Refuse a file that was cut short, or whose media is in another file."""
    file = memoryview(data)
    kinds = [kind for kind, _ in _boxes(file) if kind in (b"moov", b"moof", b"mdat", b"meta")]
    if b"moov" not in kinds:
        if b"meta" in kinds:
            raise InvalidRequest("it is a still picture")
        raise InvalidRequest("it is truncated: its index (the moov box) is missing")
    if kinds[-1] == b"moof":
        raise InvalidRequest("it is truncated: its last fragment has no data")
    for references in _find(file, b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        for _, reference in _boxes(references[8:]):
            if not int.from_bytes(reference[:4]) & SELF_CONTAINED:
                raise InvalidRequest("it refers to another file, which is never opened")


def orientation(data: bytes, track_id: int) -> Orientation:
    """PyAV tells this only of a decoded frame."""
    matrix = np.eye(2)
    for track in _find(_track(data, track_id), b"tkhd"):
        matrix = _matrix(track, 52 if _has_long_times(track) else 40)
    for movie in _find(memoryview(data), b"moov", b"mvhd"):
        matrix = matrix @ _matrix(movie, 48 if _has_long_times(movie) else 36)
    return Orientation.nearest_to(matrix)


def stored_size(data: bytes, track_id: int) -> tuple[int, int]:
    """For MPEG-4 Part 2 and H.263, whose width and height FFmpeg leaves to the decoder."""
    for descriptions in _find(_track(data, track_id), b"mdia", b"minf", b"stbl", b"stsd"):
        for _, description in _boxes(descriptions[8:]):
            return int.from_bytes(description[24:26]), int.from_bytes(description[26:28])
    return 0, 0


def _track(data: bytes, track_id: int) -> memoryview:
    for track in _find(memoryview(data), b"moov", b"trak"):
        for header in _find(track, b"tkhd"):
            offset = 20 if _has_long_times(header) else 12
            if int.from_bytes(header[offset : offset + 4], signed=True) == track_id:
                return track
    return memoryview(b"")


def _has_long_times(header: memoryview) -> bool:
    return int.from_bytes(header[:1]) == 1  # the box's version


def _matrix(header: memoryview, offset: int) -> NDArray[np.float64]:
    if len(header) < offset + 20:
        raise InvalidRequest("it is damaged: a header is too short")
    a, b, _, c, d = struct.unpack_from(">5i", header, offset)
    return np.array([[a, b], [c, d]], dtype=np.float64)


def _find(parent: memoryview, kind: bytes, *deeper: bytes) -> Iterator[memoryview]:
    for found, body in _boxes(parent):
        if found == kind:
            yield from _find(body, *deeper) if deeper else [body]


def _boxes(parent: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(parent) >= 8:
        size, kind = struct.unpack_from(">I4s", parent)
        start = 8
        if size == 1:
            size, start = int.from_bytes(parent[8:16]), 16
        elif size == 0:
            size = len(parent)
        if not start <= size <= len(parent):
            if kind in (b"moov", b"moof", b"mdat"):
                raise InvalidRequest(f"it is truncated: it ends inside its {kind.decode()} box")
            return  # some cameras append notes of their own, which are not boxes
        yield kind, parent[start:size]
        parent = parent[size:]
