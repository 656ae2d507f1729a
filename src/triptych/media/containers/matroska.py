"""The elements that WebM and MKV files are made of."""

import zlib
from collections.abc import Iterator

from triptych.errors import InvalidRequest

HEADER, SEGMENT, CLUSTER, TRACKS, CHECKSUM = 0x1A45DFA3, 0x18538067, 0x1F43B675, 0x1654AE6B, 0xBF
# A cluster's timestamp, position, previous size, blocks and silent tracks; padding and checksums.
IN_A_CLUSTER = {0xE7, 0xA7, 0xAB, 0xA3, 0xA0, 0x5854, 0xEC, CHECKSUM}
# A segment's seek head, info, cues, attachments, chapters and tags.
METADATA = {0x114D9B74, 0x1549A966, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367}
KNOWN = {HEADER, SEGMENT, CLUSTER, TRACKS} | IN_A_CLUSTER | METADATA


def check(data: bytes) -> None:
    """Refuse a file that was cut short or has a hole. FFmpeg would skip to what it can read."""
    for kind, body in _elements(_segment(data)):
        kinds = {inner for inner, _ in _elements(body)} if kind == CLUSTER else {kind}
        if not kinds <= KNOWN:
            raise _damaged()
        has_checksum = kind == CLUSTER and bytes(body[:2]) == bytes([CHECKSUM, 0x84])
        if has_checksum and int.from_bytes(body[2:6], "little") != zlib.crc32(body[6:]):
            raise InvalidRequest("it is damaged: a cluster does not match its checksum")


def _segment(data: bytes) -> memoryview:
    for kind, body in _elements(memoryview(data)):
        if kind == SEGMENT:
            return body
    raise _truncated()


def _elements(parent: memoryview) -> Iterator[tuple[int, memoryview]]:
    while parent:
        kind, _, parent = _number(parent)
        marked_size, marker, parent = _number(parent)
        size = marked_size - marker
        if size == marker - 1:
            # A live recording leaves sizes unknown. Its segment runs to the end of the file, and
            # its clusters' elements are taken as the segment's own.
            size = len(parent) if kind == SEGMENT else 0
        if size > len(parent):
            raise _truncated() if kind in KNOWN else _damaged()
        yield kind, parent[:size]
        parent = parent[size:]


def _number(data: memoryview) -> tuple[int, int, memoryview]:
    """A number whose first set bit marks its length: the number, that bit, and what follows."""
    length = 9 - data[0].bit_length() if data else 1
    if length > 8:
        raise _damaged()
    if length > len(data):
        raise _truncated()
    return int.from_bytes(data[:length]), 1 << 7 * length, data[length:]


def _truncated() -> InvalidRequest:
    return InvalidRequest("it is truncated: it ends inside an element")


def _damaged() -> InvalidRequest:
    return InvalidRequest("it is damaged: a part of it is not a Matroska element")
