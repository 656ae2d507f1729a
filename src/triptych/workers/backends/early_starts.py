"""Limits the prompts that begin their prefill while an encoder still works on their images."""

from contextlib import AsyncExitStack


class EarlyStartBudget:
    """The share of the engine that prompts may hold while they wait for an encoder.

    They get half of the batch and half of the tokens, so that a prompt of text never has to wait
    for an encoder too.
    """

    def __init__(self, batch_size: int, capacity_tokens: int, block_size: int) -> None:
        self._max_prompts = batch_size // 2
        self._max_tokens = capacity_tokens // 2
        self._block_size = block_size
        self._prompt_sizes: list[int] = []  # in tokens, rounded up to whole blocks

    def try_take(self, prompt_tokens: int, held: AsyncExitStack) -> bool:
        """Whether the prompt fits. If it does, it is counted until `held` closes."""
        size = -(-prompt_tokens // self._block_size) * self._block_size
        if len(self._prompt_sizes) >= self._max_prompts:
            return False
        if sum(self._prompt_sizes) + size > self._max_tokens:
            return False
        self._prompt_sizes.append(size)
        held.callback(self._prompt_sizes.remove, size)
        return True
