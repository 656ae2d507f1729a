"""Reads a PDF's objects as leniently as viewers do: one of the wrong type counts as absent."""

from decimal import Decimal
from typing import Any

from pikepdf import Array, Dictionary, Stream, String


def dictionary(parent: Any, *keys: str) -> Any:
    for key in keys:
        parent = parent.get(key) if isinstance(parent, Dictionary | Stream) else None
    return parent if isinstance(parent, Dictionary | Stream) else Dictionary()


def items(value: Any) -> list[Any]:
    """An array's items. Many keys may hold one item in place of an array."""
    found = list(value) if isinstance(value, Array) else [value]
    return [each for each in found if each is not None]


def numbers(value: Any) -> list[float]:
    return [float(each) for each in items(value) if isinstance(each, int | Decimal)]


def text(value: Any) -> str:
    if isinstance(value, Stream):
        value = String(value.read_bytes())
    return str(value) if isinstance(value, String) else ""
