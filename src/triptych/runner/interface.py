"""The forward step: flat tensors in, logits out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor

from triptych.memory.layout import CacheLayout
from triptych.models.family import Family
from triptych.runner.batch import Batch
from triptych.settings import DEFAULT_MAX_LORAS


class Runner(Protocol):
    """One implementation of the language model's forward step over the paged KV pool."""

    def __call__(self, batch: Batch) -> Tensor:
        """Fill the batch's slots in the KV pool, and return `[logit_indices, vocabulary]`."""


class StepAttention(Protocol):
    """One step's attention over one table of blocks, which each of its layers calls in turn."""

    def __call__(
        self, layer: int, query: Tensor, entries: Tensor | None, scale: float, window: int | None
    ) -> Tensor:
        """Store the new entries, if any, and attend. `layer` counts within a block.

        `query` and the result are `[tokens, heads, head size]`, and `entries` is
        `[tokens, key and value, KV heads, head size]`.
        """


# Makes it from blocks of `[layers, block size, key and value, KV heads, head size]`.
AttentionFactory = Callable[[Tensor, Batch], StepAttention]


@dataclass(frozen=True)
class RunnerInputs:
    """The model and the pools that any runner is made from."""

    model: Any  # the HF model, without its encoders
    family: Family
    cache: Tensor  # the KV pool, as `[blocks, *block_shape]`
    embeddings: Tensor | None  # the embedding pool's rows
    most_adapters: int = DEFAULT_MAX_LORAS  # on the device
    task: str = "generate"  # for which the model was loaded

    @cached_property
    def layout(self) -> CacheLayout:
        return self.family.cache_layout(self.cache.shape[2], self.cache.itemsize)
