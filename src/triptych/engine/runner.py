"""The forward step: flat tensors in, logits out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from triptych.engine.attention import PagedAttention
from triptych.engine.batch import Batch

if TYPE_CHECKING:
    from triptych.models.family import Family

ATTENTION = "triptych_paged"  # load the language model with this attention implementation


class Runner(Protocol):
    def __call__(self, batch: Batch) -> Tensor:
        """Fill the batch's slots in the KV pool, and return `[logit_indices, vocabulary]`."""


@dataclass(frozen=True)
class Parts:
    """What any runner is made from."""

    model: Any  # the stock model's language half
    family: "Family"
    cache: Tensor  # the KV pool, as `[blocks, *block_shape]`
    embeddings: Tensor | None  # the embedding pool's rows


class StockRunner:
    """Runs transformers' own layers, with only their attention replaced."""

    def __init__(self, parts: Parts) -> None:
        self._decoder = parts.model.get_decoder()
        self._head = parts.model.lm_head
        self._cache = parts.cache
        self._embeddings = parts.embeddings
        self._decoder_arguments = parts.family.decoder_arguments

    def __call__(self, batch: Batch) -> Tensor:
        inputs = self._decoder.embed_tokens(batch.token_ids)
        arguments = {}
        if self._embeddings is not None and len(batch.image_rows):
            image_rows = self._embeddings[batch.image_rows]
            inputs[batch.image_indices] = image_rows[:, : inputs.shape[1]]
            is_image = torch.zeros_like(batch.token_ids, dtype=torch.bool)
            is_image[batch.image_indices] = True
            arguments = self._decoder_arguments(is_image, image_rows)
        hidden = self._decoder(
            inputs_embeds=inputs[None],
            position_ids=batch.position_ids,
            use_cache=False,
            paged_attention=PagedAttention(self._cache, batch),
            **arguments,
        ).last_hidden_state
        logits: Tensor = self._head(hidden[0, batch.logit_indices])
        return logits


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged_attention: PagedAttention,
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return paged_attention(module.layer_idx, query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(ATTENTION, _paged_attention)
