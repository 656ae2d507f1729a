"""Parses a stranger's JSON within bounded time and memory."""

import json
import re
import sys
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import Any

from triptych.errors import InvalidRequest
from triptych.settings import Limits

STRUCTURE = re.compile(r'["\[\]{},]')
SURROGATE = re.compile(r"[\ud800-\udfff]")


class LongFloat(float):
    """A number with more digits than a float keeps. A JSON schema may depend on all of them."""

    text: str


def _read_float(text: str) -> float:
    if len(text) <= sys.float_info.dig:
        return float(text)
    number = LongFloat(text)
    number.text = text
    return number


def load_json(document: bytes | str, what: str, limits: Limits) -> Any:
    try:
        if isinstance(document, bytes):
            document = document.decode(json.detect_encoding(document))
        _check_structure(document, what, limits)
        value = json.loads(document, parse_float=_read_float)
        return _without_surrogates(value) if "\\u" in document else value
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{what} is not JSON: {error}") from None


def _without_surrogates(value: Any) -> Any:
    """A client that cuts an emoji sends half of a surrogate pair, in every later turn too."""
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_surrogates, value))
    may_have_some = isinstance(value, str) and not value.isascii()
    return SURROGATE.sub("\ufffd", value) if may_have_some else value


def _check_structure(text: str, what: str, limits: Limits) -> None:
    """Refuse a document that is nested too deeply or has too many items.

    This comes before parsing, which would make each `[]` an object thirty times its size.
    """
    at = depth = items = 0
    while match := STRUCTURE.search(text, at):
        mark = match[0]
        at = match.end()
        if mark == '"':
            at = _end_of_string(text, at)
        elif mark in "[{":
            depth += 1
        elif mark in "]}":
            depth -= 1
        items += 1
        if depth > limits.max_json_depth:
            raise InvalidRequest(
                f"{what} is nested past the limit of {limits.max_json_depth} (--max-json-depth)"
            )
        if items > limits.max_json_items:
            raise InvalidRequest(
                f"{what} has more than {limits.max_json_items} strings, brackets and commas "
                "(--max-json-items)"
            )


def _end_of_string(text: str, start: int) -> int:
    """Where the string ends. The usual long one, a data URL, is passed without making a copy."""
    quote = text.find('"', start)
    if quote >= 0 and text[quote - 1] != "\\":
        return quote + 1
    return int(scanstring(text, start)[1])
