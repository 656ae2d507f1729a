"""The weights of a language model, read out of the HF modules for the native step.

It runs one shape of model: layers of RMSNorm, grouped-query attention with RoPE, and a gated
SiLU MLP.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.models.families.registry import sliding_window
from triptych.runner.batch import Batch
from triptych.runner.cpu.layers import NativeLinear
from triptych.runner.cpu.weights import Int8Weights
from triptych.runner.interface import RunnerInputs
from triptych.runner.projections import stacked_weights

MOST_TABLED_POSITIONS = 16384  # a long video can put the text after it far further on


class Projection(NamedTuple):
    """The parameters of one linear layer, or of several that read the same input."""

    weight: Tensor | Int8Weights
    bias: Tensor | None


@dataclass(frozen=True)
class LayerWeights:
    """One decoder layer's weights, with the projections that read the same input fused."""

    attention_norm: Tensor
    qkv: Projection
    query_norm: Tensor | None
    key_norm: Tensor | None
    window: int  # 0 where a token sees all that came before it
    output: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection


class LayerInputs(NamedTuple):
    """What the decoder layers read of a batch: its embeddings and its rotary angles."""

    hidden: Tensor  # [tokens, hidden size]
    cos: Tensor  # [tokens, head size]
    sin: Tensor
    deepstack: Tensor  # [image tokens, depth, hidden size]: added after each of the first layers


class Embedder:
    """The first stage of the native step, which turns a batch into `LayerInputs`.

    It uses the HF modules, which know each family's RoPE.
    """

    def __init__(self, inputs: RunnerInputs) -> None:
        self._table = inputs.model.get_decoder().embed_tokens.weight
        self._rotary = inputs.model.get_decoder().rotary_emb
        self._varies_with_length = self._rotary.rope_type in ("dynamic", "longrope")
        self._table_of_angles = np.empty((2, 0, 0), np.float32)  # cos and sin, by position
        self._embeddings = inputs.embeddings

    def __call__(self, batch: Batch) -> LayerInputs:
        hidden = self._table.index_select(0, batch.token_ids).float()
        deepstack = hidden.new_empty(0, 0, hidden.shape[1])
        if self._embeddings is not None and len(batch.image_rows):
            rows = self._embeddings.index_select(0, batch.image_rows).float()
            rows = rows.unflatten(1, (-1, hidden.shape[1]))
            hidden.index_copy_(0, batch.image_indices, rows[:, 0])
            deepstack = rows[:, 1:]
        return LayerInputs(hidden, *self._angles(hidden, batch), deepstack)

    def _angles(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Those of text come from a table, since the module is slow beside an answer's step."""
        positions = batch.positions.numpy()
        needed = positions.max() + 1
        is_text = (positions == positions[0]).all()
        if self._varies_with_length or not is_text or needed > MOST_TABLED_POSITIONS:
            cos, sin = self._rotary(hidden, batch.position_ids)
            return cos[0], sin[0]
        if needed > self._table_of_angles.shape[1]:
            every = torch.arange(2 * needed).expand(len(positions), 1, -1).squeeze(0)
            self._table_of_angles = torch.cat(self._rotary(hidden, every)).numpy()
        cos, sin = map(torch.from_numpy, self._table_of_angles[:, positions[0]])
        return cos, sin


class DecoderWeights:
    """All the weights of a language model, less its embedding table.

    They are shared with the HF model, which keeps working.
    """

    def __init__(self, model: Any) -> None:
        if getattr(model, "is_quantized", False):
            raise NotImplementedError("the model's layers are quantised")
        decoder = model.get_decoder()
        if (activation := decoder.config.hidden_act) != "silu":
            raise NotImplementedError(f"the model's activation is {activation}, not silu")
        self.heads: int = decoder.config.num_attention_heads
        self.epsilon: float = decoder.config.rms_norm_eps
        self.scale: float = decoder.layers[0].self_attn.scaling
        self.layers = [_read_layer(layer) for layer in decoder.layers]
        self.norm: Tensor = decoder.norm.weight.float()
        self.head = _stacked(model.lm_head)


def _read_layer(layer: Any) -> LayerWeights:
    attention, mlp = layer.self_attn, layer.mlp
    has_norms = hasattr(attention, "q_norm")
    return LayerWeights(
        attention_norm=layer.input_layernorm.weight.float(),
        qkv=_stacked(attention.q_proj, attention.k_proj, attention.v_proj),
        query_norm=attention.q_norm.weight.float() if has_norms else None,
        key_norm=attention.k_norm.weight.float() if has_norms else None,
        window=sliding_window(attention),
        output=_stacked(attention.o_proj),
        mlp_norm=layer.post_attention_layernorm.weight.float(),
        gate_up=_stacked(mlp.gate_proj, mlp.up_proj),
        down=_stacked(mlp.down_proj),
    )


def _stacked(*linears: Any) -> Projection:
    if not isinstance(linears[0], NativeLinear):
        return Projection(*stacked_weights(*linears))
    packed = [each.packed for each in linears]
    bias = torch.cat([each.values["bias"].flatten()[: each.outputs] for each in packed])
    return Projection(Int8Weights.stacked(list(map(Int8Weights.unpacked, packed))), bias)
