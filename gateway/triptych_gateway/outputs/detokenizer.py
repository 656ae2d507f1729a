"""Turns tokens into text."""

import codecs
from collections.abc import Sequence
from typing import Any, Protocol

from tokenizers.decoders import DecodeStream

from triptych.models.checkpoint import Checkpoint


class TextDecoder(Protocol):
    """Something that turns one answer's tokens into text as they come."""

    def push(self, token_id: int) -> str:
        """The text that this token completes."""

    def flush(self) -> str:
        """Whatever was held back, now that the answer has ended."""


class Detokenizer:
    """The model's tokens as text: all at once, as a stream, or as each token's own bytes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.family.processor.tokenizer.backend_tokenizer
        self._vocabulary = checkpoint.vocabulary
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_token_ids = {token_id for token_id, each in added.items() if each.special}

    def stream(self, skipped: frozenset[int] = frozenset()) -> "TextStream":
        return TextStream(self._tokenizer, skipped)

    def exact_stream(self, skipped: frozenset[int] = frozenset()) -> "ExactTextStream":
        return ExactTextStream(self, skipped)

    def text_of(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids)))

    def bytes_of(self, token_id: int) -> bytes:
        return self._vocabulary.decode_bytes([token_id])


class TextStream:
    """One answer's text, piece by piece. The pieces join to what a one-shot decode would give.

    A character that is split over several tokens is held back until it is whole.
    """

    def __init__(self, tokenizer: Any, skipped: frozenset[int] = frozenset()) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._restart()

    def _restart(self) -> None:
        self._stream = DecodeStream(skip_special_tokens=False)
        self._token_ids: list[int] = []
        self._held = 0  # tokens since the last piece
        self._sent = 0  # characters

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        try:
            piece: str = self._stream.step(self._tokenizer, token_id) or ""
        except Exception:  # tokenizers raises nothing narrower
            # With byte fallback, a stray byte turns characters already sent into U+FFFD in a
            # one-shot decode. They cannot be taken back, so carry on from here.
            held = self._decode(self._token_ids[len(self._token_ids) - self._held :])
            self._restart()
            return held + self.push(token_id)
        self._token_ids.append(token_id)
        self._held = 0 if piece else self._held + 1
        self._sent += len(piece)
        return piece

    def flush(self) -> str:
        """What was held back for a character that never came."""
        if not self._held:
            return ""
        rest = self._decode(self._token_ids)[self._sent :]
        self._restart()
        return rest

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))


class ExactTextStream:
    """One answer's text as its tokens' own bytes, piece by piece.

    Those are what a format is enforced on, and what carries a raw prompt on. A tokenizer may decode
    otherwise, as by dropping a leading space.
    """

    def __init__(self, detokenizer: Detokenizer, skipped: frozenset[int]) -> None:
        self._detokenizer = detokenizer
        self._skipped = skipped
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        return self._decoder.decode(self._detokenizer.bytes_of(token_id))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
