"""The forward step on transformers' own layers, with the paged pool plugged in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from triptych.runner.adapters import AdapterBank
from triptych.runner.attention.layers import LayerAttention
from triptych.runner.attention.paged import PagedAttention
from triptych.runner.batch import Batch
from triptych.runner.interface import AttentionFactory, RunnerInputs
from triptych.runner.recurrent import PagedStates, RecurrentStep

ATTENTION = "triptych_paged"  # load the language model with this attention implementation
# The model's own arguments, which it hands on to attention and which mean nothing there.
PASSED_THROUGH = {"position_ids", "use_cache"}

# One layer's way to the pool: its attention, or its `RecurrentStep`.
Paged = Callable[..., Tensor]


class UnsupportedAttention(NotImplementedError):
    """An argument, such as a soft cap, that paged attention lacks. To drop it would be wrong."""


def call_layer(layer: Any, paged: Paged, *arguments: Any, **options: Any) -> Tensor:
    hidden: Tensor = type(layer).forward(layer, *arguments, paged=paged, **options)
    return hidden


@dataclass(frozen=True)
class HfRunner:
    """The runner of any family: transformers' own layers, reading and writing the paged pool.

    With its defaults it is all plain torch, and the reference for every other runner.
    """

    inputs: RunnerInputs
    attention: AttentionFactory = PagedAttention
    states: Callable[[RunnerInputs, Batch], PagedStates] = PagedStates
    call_layer: Callable[..., Tensor] = call_layer
    bank: AdapterBank = field(default_factory=AdapterBank)

    def __post_init__(self) -> None:
        decoder, layout = self.inputs.model.get_decoder(), self.inputs.layout
        self.inputs.family.prepare_decoder(decoder)
        for index, layer in enumerate(decoder.layers):
            layer.forward = partial(_layer_forward, index, layer)
            if layout.state and index in layout.state_layers:
                module = getattr(layer, layout.state.module)
                # Not a partial, which some versions of torch compile anew for each layer.
                module.forward = MethodType(_recurrent_forward, module)

    def __call__(self, batch: Batch) -> Tensor:
        if not batch.adapters:
            return self._forward(batch)
        self.bank.load(list(batch.adapters), self.inputs.most_adapters, like=self.inputs.cache)
        with self.bank.applied(self.inputs.model, batch.adapters, batch.token_ids):
            return self._forward(batch)

    def _forward(self, batch: Batch) -> Tensor:
        model, family, embeddings = self.inputs.model, self.inputs.family, self.inputs.embeddings
        decoder, state_layers = model.get_decoder(), self.inputs.layout.state_layers
        attention = LayerAttention(self.inputs, batch, self.attention)
        states = self.states(self.inputs, batch) if state_layers else None

        def run_layer(index: int, layer: Any, *arguments: Any, **options: Any) -> Tensor:
            paged: Paged = partial(attention, index)
            if states and index in state_layers:
                paged = states.of_layer(state_layers.index(index))
            return self.call_layer(layer, paged, *arguments, **options)

        inputs, arguments = family.embed_tokens(decoder, batch.token_ids)
        if embeddings is not None and len(batch.image_rows):
            image_rows = embeddings.index_select(0, batch.image_rows)
            inputs.index_copy_(0, batch.image_indices, image_rows[:, : inputs.shape[1]])
            arguments |= family.decoder_arguments(batch.image_indices, image_rows)
        hidden = decoder(
            inputs_embeds=inputs[None],
            position_ids=batch.position_ids,
            use_cache=False,
            run_layer=run_layer,
            **arguments,
        ).last_hidden_state
        outputs: Tensor = model.lm_head(hidden[0].index_select(0, batch.logit_indices))
        return outputs if self.inputs.task == "embed" else family.cap_logits(outputs)


def _layer_forward(*arguments: Any, run_layer: Callable[..., Tensor], **options: Any) -> Tensor:
    """The decoder hands its arguments on to each layer, so runners can share one model."""
    return run_layer(*arguments, **options)


def _recurrent_forward(
    module: Any, hidden_states: Tensor, paged: RecurrentStep, **for_attention: Any
) -> Tensor:
    return paged(module, hidden_states[0])[None]


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    attention_mask: None,
    *,
    paged: Paged,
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
    entries = None
    if key is not None and value is not None:
        entries = torch.stack([each[0].transpose(0, 1) for each in (key, value)], dim=1)
    return paged(query[0].transpose(0, 1).contiguous(), entries, scaling, sliding_window)[
        None
    ], None


AttentionInterface.register(ATTENTION, _paged_attention)
