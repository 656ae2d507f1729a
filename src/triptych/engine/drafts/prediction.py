"""Follows an answer through the text that it is predicted to have.

It works on bytes, since a word has other tokens after markup than after a space.
"""

import re
from typing import NamedTuple

from llguidance import LLTokenizer

SPACE = re.compile(rb"\s{0,80}")
LOOK_AHEAD_BYTES = 24  # enough that the first token does not depend on what comes later
SEARCH_BYTES = 32768  # on each side, which bounds a token's cost
RECENT_TOKENS = 3


class Place(NamedTuple):
    """Where an answer has come to in its prediction."""

    anchor: int = 0  # after the last text that it is known to have copied
    run: int = 0  # how many tokens in a row it has just copied
    # If the last tokens were not at the anchor: where else they end, and how many matched there.
    lead: int = 0
    lead_tokens: int = 0
    recent: tuple[bytes, ...] = ()


class Prediction:
    """A text that an answer may copy: in any order, with gaps, and with markup in between."""

    def __init__(self, text: str, vocabulary: LLTokenizer) -> None:
        self._text = text.encode()
        self._vocabulary = vocabulary

    def after(self, place: Place, piece: bytes) -> Place:
        """The place after one more token."""
        recent = (*place.recent, piece)[-RECENT_TOKENS:]
        if end := self._end_of(piece, place.anchor):
            return Place(end, place.run + 1, recent=recent)
        if place.lead and (end := self._end_of(piece, place.lead)):
            return Place(end, place.lead_tokens + 1, recent=recent)
        for count in range(len(recent), 0, -1):
            if lead := self._find(b"".join(recent[-count:]).strip(), place.anchor):
                return Place(place.anchor, 0, lead, count, recent)
        return Place(place.anchor, recent=recent)

    def token_at(self, start: int, with_space: bool) -> int | None:
        if not with_space:
            start = self._skip_space(start)
        token_ids = self._vocabulary.tokenize_bytes(self._text[start : start + LOOK_AHEAD_BYTES])
        return token_ids[0] if token_ids else None

    def gap_at(self, start: int) -> str:
        """Whether a line ends there, or a word, or neither."""
        space = self._text[start : self._skip_space(start)]
        return "line" if b"\n" in space or start == len(self._text) else "word" if space else ""

    def _end_of(self, piece: bytes, start: int) -> int:
        """Where the piece ends if it comes next, whatever the spaces before it, or else 0."""
        if not self._text.startswith(piece, start):
            piece, start = piece.strip(), self._skip_space(start)
        return start + len(piece) if piece and self._text.startswith(piece, start) else 0

    def _find(self, piece: bytes, start: int) -> int:
        """Where the piece next ends, or else where it last did, or else 0."""
        found = self._text.find(piece, start, start + SEARCH_BYTES)
        if found < 0:
            found = self._text.rfind(piece, max(0, start - SEARCH_BYTES), start + len(piece))
        return found + len(piece) if piece and found >= 0 else 0

    def _skip_space(self, start: int) -> int:
        space = SPACE.match(self._text, start)
        return space.end() if space else start
