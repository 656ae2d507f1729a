"""The plain forward step: transformers' own layers, with paged attention plugged in."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from triptych.runner.attention.layers import LayerAttention
from triptych.runner.attention.paged import PagedAttention
from triptych.runner.batch import Batch
from triptych.runner.interface import AttentionFactory, RunnerInputs
from triptych.runner.recurrent import PagedStates, use_paged_states

ATTENTION = "triptych_paged"  # load the language model with this attention implementation
# The model's own arguments, which it hands on to attention and which mean nothing there.
PASSED_THROUGH = {"position_ids", "use_cache", "paged_states"}


class UnsupportedAttention(NotImplementedError):
    """An argument, such as a soft cap, that paged attention lacks. To drop it would be wrong."""


class HfRunner:
    """The runner of any family: transformers' own layers, reading and writing the paged pool.

    With attention in plain torch, it is the reference for every other runner.
    """

    def __init__(self, inputs: RunnerInputs, attention: AttentionFactory = PagedAttention) -> None:
        self._inputs = inputs
        self._attention = attention
        self._decoder = inputs.model.get_decoder()
        self._head = inputs.model.lm_head
        use_paged_states(self._decoder, inputs.layout)

    def __call__(self, batch: Batch) -> Tensor:
        family, embeddings = self._inputs.family, self._inputs.embeddings
        inputs, arguments = family.embed_tokens(self._decoder, batch.token_ids)
        if embeddings is not None and len(batch.image_rows):
            image_rows = embeddings.index_select(0, batch.image_rows)
            inputs.index_copy_(0, batch.image_indices, image_rows[:, : inputs.shape[1]])
            is_image = torch.zeros_like(batch.token_ids, dtype=torch.bool)
            is_image.index_fill_(0, batch.image_indices, True)
            arguments |= family.decoder_arguments(is_image, image_rows)
        hidden = self._decoder(
            inputs_embeds=inputs[None],
            position_ids=batch.position_ids,
            use_cache=False,
            paged_attention=LayerAttention(self._inputs, batch, self._attention),
            paged_states=PagedStates(self._inputs, batch) if batch.state_rows is not None else None,
            **arguments,
        ).last_hidden_state
        return family.cap_logits(self._head(hidden[0].index_select(0, batch.logit_indices)))


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged_attention: LayerAttention,
    scaling: float,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    is_causal: bool = True,
    **others: Any,
) -> tuple[Tensor, None]:
    """Adapt a `LayerAttention` to the signature and layout of transformers' attention functions."""
    unknown = {name for name, given in others.items() if given is not None} - PASSED_THROUGH
    if dropout or not is_causal:
        unknown.add("dropout" if dropout else "is_causal=False")
    if unknown:
        raise UnsupportedAttention(", ".join(sorted(unknown)))
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    output = paged_attention(module.layer_idx, query, key, value, scaling, sliding_window)
    return output[None], None


AttentionInterface.register(ATTENTION, _paged_attention)
