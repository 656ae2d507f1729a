"""The forward step: flat tensors in, logits out."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from triptych.models.family import Family
from triptych.runner.batch import Batch


class Runner(Protocol):
    """One implementation of the language model's forward step over the paged KV pool."""

    def __call__(self, batch: Batch) -> Tensor:
        """Fill the batch's slots in the KV pool, and return `[logit_indices, vocabulary]`."""


class StepAttention(Protocol):
    """One step's attention over the paged KV pool, which each layer calls in turn."""

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Store the new keys and values, then attend. Tensors are `[tokens, heads, head size]`."""


@dataclass(frozen=True)
class RunnerInputs:
    """The model and the pools that any runner is made from."""

    model: Any  # the stock model's language half
    family: Family
    cache: Tensor  # the KV pool, as `[blocks, *block_shape]`
    embeddings: Tensor | None  # the embedding pool's rows
