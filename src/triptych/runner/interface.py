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


@dataclass(frozen=True)
class RunnerInputs:
    """The model and the pools that any runner is made from."""

    model: Any  # the stock model's language half
    family: Family
    cache: Tensor  # the KV pool, as `[blocks, *block_shape]`
    embeddings: Tensor | None  # the embedding pool's rows
