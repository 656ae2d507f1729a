"""Turns tokens into text."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from triptych.models.checkpoint import Checkpoint


class Detokenizer:
    """The model's tokens as text: all at once, as a stream, or as each token's own bytes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.family.processor.tokenizer.backend_tokenizer
        self._vocabulary = checkpoint.vocabulary

    def stream(self) -> "TextStream":
        return TextStream(self._tokenizer)

    def text_of(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids)))

    def bytes_of(self, token_id: int) -> bytes:
        return self._vocabulary.decode_bytes([token_id])


class TextStream:
    """One answer's text, piece by piece. The pieces join to what a one-shot decode would give.

    A character that is split over several tokens is held back until it is whole.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._restart()

    def _restart(self) -> None:
        self._stream = DecodeStream(skip_special_tokens=True)
        self._token_ids: list[int] = []
        self._held = 0  # tokens since the last piece
        self._sent = 0  # characters

    def push(self, token_id: int) -> str:
        try:
            piece: str = self._stream.step(self._tokenizer, token_id) or ""
        except Exception:  # tokenizers raises nothing narrower
            # With byte fallback, a stray byte turns characters already sent into U+FFFD in a
            # one-shot decode. They cannot be taken back, so carry on from here.
            held = self._tokenizer.decode(self._token_ids[len(self._token_ids) - self._held :])
            self._restart()
            return str(held) + self.push(token_id)
        self._token_ids.append(token_id)
        self._held = 0 if piece else self._held + 1
        self._sent += len(piece)
        return piece

    def flush(self) -> str:
        """What was held back for a character that never came."""
        if not self._held:
            return ""
        whole: str = self._tokenizer.decode(self._token_ids)
        return whole[self._sent :]
