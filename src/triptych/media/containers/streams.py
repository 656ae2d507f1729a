"""Checks that WAV, Ogg, MP3, FLAC, AVI and GIF files are whole."""

import struct
import zlib

from triptych.errors import InvalidRequest

# A program that writes a WAV file to a pipe cannot know its size, and declares about 2 or 4 GiB.
UNKNOWN_WAV_SIZE = 0x7FFF0000
OGG_HEADER_BYTES = 27
REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def without_id3(data: bytes) -> memoryview:
    """What follows the tags that may open an MP3 or FLAC file."""
    rest = memoryview(data)
    while bytes(rest[:3]) == b"ID3" and len(rest) >= 10:
        size = sum(byte << shift for byte, shift in zip(rest[6:10], (21, 14, 7, 0), strict=True))
        footer = 10 if rest[5] & 0x10 else 0
        rest = rest[10 + size + footer :]
        if not rest:
            raise InvalidRequest("it is truncated: it ends inside its tags")
    return rest


def check_wav(data: bytes) -> None:
    position = 12
    while position + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, position)
        position += 8
        if kind == b"data":
            if len(data) - position < size < UNKNOWN_WAV_SIZE:
                raise _truncated(len(data) - position, size, "bytes of audio")
            return
        position += size + size % 2
    raise InvalidRequest("it is truncated: it ends before its audio begins")


def check_ogg(data: bytes) -> None:
    """A live recording may not mark its last page, so a cut between pages cannot be told."""
    position = 0
    while position < len(data):
        if not b"OggS".startswith(data[position : position + 4]):
            if data.find(b"OggS", position) < 0:
                return  # a tag that some editors append
            raise InvalidRequest("it is damaged: a part of it is not an Ogg page")
        table = position + OGG_HEADER_BYTES
        segments = data[table - 1] if table <= len(data) else 0
        end = table + segments + sum(data[table : table + segments])
        if end > len(data):
            raise InvalidRequest("it is truncated: it ends inside a page")
        if not _matches_its_checksum(data[position:end]):
            raise InvalidRequest("it is damaged: a page does not match its checksum")
        position = end


def _matches_its_checksum(page: bytes) -> bool:
    """Ogg's CRC is zlib's with the bits in the other order, and without its two inversions."""
    page = page.translate(REVERSED_BITS)
    checksum = zlib.crc32(page[:22] + bytes(4) + page[26:], 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum == int.from_bytes(page[22:26])


def check_mp3(data: bytes) -> None:
    """Only a file that opens with a Xing or Info frame declares its size, as most do."""
    frames = without_id3(data)
    opening = bytes(frames[:64])
    tag = max(opening.find(b"Xing"), opening.find(b"Info"))
    if tag < 0:
        return
    flags = int.from_bytes(opening[tag + 4 : tag + 8])
    has_count, has_size = flags & 1, flags & 2
    size_at = tag + (12 if has_count else 8)
    size = int.from_bytes(opening[size_at : size_at + 4])
    # Against the whole file, since some encoders count its tags too.
    if has_size and len(data) < size:
        raise _truncated(len(data), size, "bytes")


def flac_samples(data: bytes) -> int:
    """How many samples a FLAC file declares for each channel, or 0 if it does not say."""
    return int.from_bytes(without_id3(data)[21:26]) % 2**36


def _truncated(present: int, declared: int, unit: str) -> InvalidRequest:
    return InvalidRequest(f"it is truncated: it has {present:,} of its {declared:,} {unit}")


def check_avi(data: bytes) -> None:
    declared = int.from_bytes(data[4:8], "little")
    if len(data) < declared < UNKNOWN_WAV_SIZE:
        raise InvalidRequest(f"it is truncated: it has {len(data):,} of its {declared:,} bytes")


def check_gif(data: bytes) -> None:
    """A frame ends with a zero. Some programs leave out the file's own mark after that."""
    if not data.endswith(b"\0") and b"\0;" not in data[-16:]:
        raise InvalidRequest("it is truncated: it ends inside a frame")
