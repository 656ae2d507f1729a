"""Finds where each value lies in a JSON text."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+"|\[\s*\]|\{\s*\}|[\[\]{},]|[^\s\[\]{},:"]+')
AFTER_NUMBER = b",]} \t\r\n"


class ValueSpan(NamedTuple):
    """A value's bytes, without its quotes. An empty list or object has none."""

    pointer: str
    start: int
    end: int
    closers: bytes  # any of which would end it there; none if it could not have gone on


def value_spans(text: bytes) -> Iterator[ValueSpan]:
    """`text` must be valid JSON."""
    path: list[int | str | None] = []  # an index, a key, or None before an object's next key
    for found in LEXEME.finditer(text):
        lexeme, (start, end) = found[0], found.span()
        if lexeme in (b"[", b"{"):
            path.append(0 if lexeme == b"[" else None)
        elif lexeme in (b"]", b"}"):
            path.pop()
        elif lexeme == b",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = json.loads(lexeme)
        elif lexeme.startswith(b'"'):
            yield ValueSpan(_pointer(path), start + 1, end - 1, b'"')
        elif lexeme.startswith((b"[", b"{")):
            yield ValueSpan(_pointer(path), end - 1, end - 1, lexeme[-1:])
        else:
            yield ValueSpan(_pointer(path), start, end, b"" if lexeme.isalpha() else AFTER_NUMBER)


def _pointer(path: list[int | str | None]) -> str:
    steps = (str(each).replace("~", "~0").replace("/", "~1") for each in path)
    return "".join(f"/{each}" for each in steps).encode(errors="replace").decode()
