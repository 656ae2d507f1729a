"""The plain forward step: transformers' own layers, with paged attention plugged in."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from triptych.runner.attention.paged import PagedAttention
from triptych.runner.batch import Batch
from triptych.runner.interface import RunnerInputs

ATTENTION = "triptych_paged"  # load the language model with this attention implementation


class StockRunner:
    """The reference runner: transformers' own layers, with only their attention replaced."""

    def __init__(self, inputs: RunnerInputs) -> None:
        self._decoder = inputs.model.get_decoder()
        self._head = inputs.model.lm_head
        self._cache = inputs.cache
        self._embeddings = inputs.embeddings
        self._decoder_arguments = inputs.family.decoder_arguments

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
    """Adapt `PagedAttention` to the signature and layout of transformers' attention functions."""
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    output = paged_attention(module.layer_idx, query, key, value, scaling, sliding_window)
    return output[None], None


AttentionInterface.register(ATTENTION, _paged_attention)
