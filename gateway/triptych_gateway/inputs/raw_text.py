"""Text to tokens and back, for clients that count or look up tokens."""

import asyncio
from collections.abc import Sequence

from triptych.errors import ContextLengthExceeded
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.prompts import check_token_ids

CHARACTERS_PER_TOKEN = 8  # twice the usual, so that a text somewhat past the context is counted


class RawTokenizer:
    """The model's tokenizer with no chat template, and with control tokens read and written out.

    No model is given these tokens, so a control token that was typed can do no harm.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.family.processor.tokenizer
        self._vocabulary_size = checkpoint.vocabulary_size
        self._context_tokens = checkpoint.context_tokens
        # Tokenising takes many times a text's size, which no budget counts.
        self._one_at_a_time = asyncio.Lock()

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        context = self._context_tokens
        if len(text) > (most := context * CHARACTERS_PER_TOKEN):
            reason = f"the text has {len(text)} characters, and at most {most} are tokenised"
            raise ContextLengthExceeded(reason, context)
        async with self._one_at_a_time:
            token_ids: list[int] = await asyncio.to_thread(
                self._tokenizer.encode, text, add_special_tokens=add_special_tokens, verbose=False
            )
        return token_ids

    async def decode(self, token_ids: Sequence[int]) -> str:
        check_token_ids(token_ids, self._vocabulary_size)
        decode = self._tokenizer.backend_tokenizer.decode
        return str(await asyncio.to_thread(decode, list(token_ids), skip_special_tokens=False))

    async def names(self, token_ids: Sequence[int]) -> list[str]:
        """Each token as the vocabulary spells it."""
        return list(await asyncio.to_thread(self._tokenizer.convert_ids_to_tokens, list(token_ids)))
