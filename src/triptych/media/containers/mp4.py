"""The boxes that MP4, MOV and M4A files are made of."""

import struct
from collections.abc import Iterator

from triptych.errors import InvalidRequest

SELF_CONTAINED = 1  # a data reference's flag


def check(data: bytes) -> None:
    """Refuse a file that was cut short, or whose media is in another file."""
    file = memoryview(data)
    kinds = [kind for kind, _ in _boxes(file) if kind in (b"moov", b"moof", b"mdat", b"meta")]
    if b"moov" not in kinds:
        if b"meta" in kinds:
            raise InvalidRequest("it is a still image")
        raise InvalidRequest("it is truncated: its index (the moov box) is missing")
    if kinds[-1] == b"moof":
        raise InvalidRequest("it is truncated: its last fragment has no data")
    for references in _find(file, b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        for _, reference in _boxes(references[8:]):
            if not int.from_bytes(reference[:4]) & SELF_CONTAINED:
                raise InvalidRequest("it refers to another file, which is never opened")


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
