"""Limits the prompts that begin their prefill while an encoder still works on their images."""

from collections.abc import Callable
from contextlib import AsyncExitStack


class EarlyStartBudget:
    """The share of the engine that prompts may hold while they wait for an encoder.

    They get half of the batch and half of each pool, so that a prompt of text never has to wait for
    an encoder too.
    """

    def __init__(
        self, batch_size: int, embedding_rows: int, kv_rows: int, kv_rows_for: Callable[[int], int]
    ) -> None:
        """`kv_rows_for` gives the rows that a prompt of so many tokens takes."""
        self._max_prompts = batch_size // 2
        self._max_tokens = embedding_rows // 2
        self._max_kv_rows = kv_rows // 2
        self._kv_rows_for = kv_rows_for
        self._prompt_lengths: list[int] = []

    def try_take(self, prompt_tokens: int, held: AsyncExitStack) -> bool:
        """Whether the prompt fits. If it does, it is counted until `held` closes."""
        lengths = [*self._prompt_lengths, prompt_tokens]
        if len(lengths) > self._max_prompts or sum(lengths) > self._max_tokens:
            return False
        if sum(map(self._kv_rows_for, lengths)) > self._max_kv_rows:
            return False
        self._prompt_lengths.append(prompt_tokens)
        held.callback(self._prompt_lengths.remove, prompt_tokens)
        return True
