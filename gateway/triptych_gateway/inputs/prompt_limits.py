"""Refuses a text that cannot fit in the context, before seconds go into tokenising it."""

from collections.abc import Sequence

from triptych import v1 as pb
from triptych.errors import ContextLengthExceeded, InvalidRequest
from triptych.media.sources import Attachment
from triptych.models.checkpoint import Checkpoint

USUAL_TOKEN_CHARACTERS = 4
SLICE_CHARACTERS = 2**15


class PromptLimits:
    """The first look at a request's texts. Its methods block, so call them off the event loop."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.family.processor.tokenizer
        self._context_tokens = checkpoint.context_tokens
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))

    def attachments(
        self, messages: Sequence[pb.Message], other_texts: Sequence[str] = ()
    ) -> list[Attachment]:
        """The messages' files, in order, once the texts have been checked."""
        if not messages:
            raise InvalidRequest("messages is empty")
        context = self._context_tokens
        if len(messages) > context or sum(len(each.parts) for each in messages) > context:
            raise ContextLengthExceeded(
                f"so many parts cannot fit in the context of {context} tokens", context
            )
        parts = [part for message in messages for part in message.parts]
        calls = [call for message in messages for call in message.tool_calls]
        texts = [*(part.text for part in parts), *(call.name + call.arguments for call in calls)]
        self.check_length([*texts, *(message.reasoning for message in messages), *other_texts])
        kinds = ((part, part.WhichOneof("content")) for part in parts)
        return [getattr(part, kind) for part, kind in kinds if kind and kind != "text"]

    def check_length(self, texts: list[str]) -> None:
        characters = sum(map(len, texts))
        context = self._context_tokens
        if characters <= context * USUAL_TOKEN_CHARACTERS:
            return
        # Twice the context, since the template may trim the text, and slices split some tokens.
        if characters > context * self._longest_token or self._has_over(2 * context, texts):
            raise ContextLengthExceeded(
                f"{characters} characters cannot fit in the context of {context} tokens", context
            )

    def _has_over(self, most_tokens: int, texts: list[str]) -> bool:
        """Tokenises a slice at a time, and only as far as it takes to know."""
        text = "".join(texts)
        tokens = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            piece = text[start : start + SLICE_CHARACTERS]
            tokens += len(self._tokenizer.encode(piece, add_special_tokens=False, verbose=False))
            if tokens > most_tokens:
                return True
        return False
