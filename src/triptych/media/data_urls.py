"""Decodes a data: URL a piece at a time, so that it takes little more memory than its file."""

import base64
import binascii
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from triptych.errors import InvalidRequest

PIECE_CHARACTERS = 2**14
BASE64_MARK = re.compile(r"base64\s*[;,]", re.IGNORECASE)
URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
WHITESPACE = b" \t\r\n\f"
FRAME_LIST = "data:video/jpeg;base64,"
NOT_BASE64 = "its data: URL is not valid base64"


def as_url(text: str) -> str:
    """Clients put either a URL or bare base64 in the same field. Only a URL has a colon."""
    return text if ":" in text[:16] else f"data:;base64,{text}"


def decode_data_url(url: str) -> Iterator[bytes]:
    """Yield the URL's content in pieces. Its media type is ignored, since it is often wrong."""
    start = url.find(",") + 1
    if not start:
        raise InvalidRequest("its data: URL has no comma before its content")
    if not BASE64_MARK.search(url, 0, start):
        return _unescape(url, start, len(url))
    if url.startswith(("b'", 'b"'), start):
        raise InvalidRequest("its data: URL holds Python's b'...'; call .decode() on the base64")
    fragment = url.find("#", start)
    return _decode_base64(_unescape(url, start, len(url) if fragment < 0 else fragment))


def _unescape(url: str, start: int, end: int) -> Iterator[bytes]:
    """`unquote_to_bytes` makes an object for each escape, so it must not get the whole URL."""
    while start < end:
        stop = min(start + PIECE_CHARACTERS, end)
        if stop < end and (split_escape := url.rfind("%", stop - 2, stop)) >= 0:
            stop = split_escape
        yield unquote_to_bytes(url[start:stop])
        start = stop


def _decode_base64(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Line breaks, the URL-safe alphabet and missing padding are all common, and are accepted."""
    rest, has_ended = b"", False
    for piece in pieces:
        padded = piece.translate(URL_SAFE_TO_STANDARD, delete=WHITESPACE)
        digits = padded.rstrip(b"=")
        if b"=" in digits or (has_ended and digits):
            raise InvalidRequest(NOT_BASE64)
        has_ended = has_ended or digits != padded
        digits = rest + digits
        in_whole_groups = len(digits) // 4 * 4
        yield _decode_groups(digits[:in_whole_groups])
        rest = digits[in_whole_groups:]
    yield _decode_groups(rest + b"=" * (-len(rest) % 4))


def _decode_groups(digits: bytes) -> bytes:
    try:
        return base64.b64decode(digits, validate=True)
    except binascii.Error:
        raise InvalidRequest(NOT_BASE64) from None
