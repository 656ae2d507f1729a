"""Keeps users' text from becoming control tokens, where transformers' own guard does not reach.

That guard finds whole tokens in the strings that a template is given. It reads no dict keys, and
cannot see a token that the template joins together from two strings.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

# The two characters that the guard puts around a token which is to stay text.
MARKS: str = mark_control_tokens("", re.compile(""))
# How they come out of a template that prints a list with Python's `repr`, or as ASCII JSON.
ESCAPED_MARKS = {escape(mark)[1:-1]: mark for mark in MARKS for escape in (repr, json.dumps)}


class ControlTokens:
    """The added tokens that only a chat template may write."""

    def __init__(self, tokenizer: Any, template: str, delimiters: Iterable[str]) -> None:
        known = set(delimiters)
        texts = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special
            or token.content in known
            or (token.content in template and not token.content.isspace())
        ]
        tokenizer.chat_control_tokens = texts
        self._beginnings = {text[:length] for text in texts for length in range(1, len(text))}
        self._longest = max(map(len, texts), default=0)
        first_characters = re.escape("".join({text[0] for text in texts}) or "<")
        self._after_a_first_character = re.compile(f"(?<=[{first_characters}])")

    def guard_keys(self, value: Any) -> Any:
        """Copy JSON data, with a break in each key wherever a control token could begin."""
        if isinstance(value, list):
            return [self.guard_keys(each) for each in value]
        if not isinstance(value, dict):
            return value
        return {
            mark_control_tokens(key, self._after_a_first_character): self.guard_keys(each)
            for key, each in value.items()
        }

    def join_split_tokens(self, parts: list[dict[str, str]]) -> list[dict[str, str]]:
        """Join each text part that ends like the beginning of a control token to the next."""
        joined: list[dict[str, str]] = []
        run: list[str] = []
        tail = ""
        for part, following in zip(parts, [*parts[1:], {}], strict=False):
            if "text" not in part:
                joined.append(part)
                continue
            run.append(part["text"])
            # Some templates trim each part.
            tail = (tail + part["text"].rstrip()[-self._longest :].lstrip())[-self._longest :]
            may_continue = any(tail[start:] in self._beginnings for start in range(len(tail)))
            if not (may_continue and "text" in following):
                joined.append({"type": "text", "text": "".join(run)})
                run, tail = [], ""
        return joined
