"""The decoder's forward step in few kernels."""

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from triptych.runner.attention.triton_kernel import TritonAttention
from triptych.runner.batch import Batch
from triptych.runner.decoder_weights import DecoderWeights, Embedder, LayerWeights
from triptych.runner.interface import RunnerInputs


class FusedRunner:
    """The runner for a GPU, with fused projections and the Triton attention kernel.

    Nothing in it waits for the device, so a CUDA graph can capture it.
    """

    def __init__(self, inputs: RunnerInputs) -> None:
        self._weights = DecoderWeights(inputs.model)
        self._embed = Embedder(inputs)
        self._cache = inputs.cache
        self._kv_heads, self._head_size = inputs.cache.shape[-2:]

    def __call__(self, batch: Batch) -> Tensor:
        weights = self._weights
        half = self._head_size // 2
        hidden, cos, sin, deepstack = self._embed(batch)
        # With the sign in the sines, swapping a head's halves is one roll.
        sin = torch.cat((-sin[:, :half], sin[:, half:]), dim=1)
        cos, sin = cos[:, None], sin[:, None]
        attention = TritonAttention(self._cache, batch)
        for index, layer in enumerate(weights.layers):
            query_key, value = self._project(hidden, layer)
            rotated = torch.addcmul(query_key * cos, query_key.roll(half, dims=2), sin)
            query, key = rotated.split([weights.heads, self._kv_heads], dim=1)
            attended = attention(index, query, key, value, weights.scale, layer.window)
            hidden += linear(attended.flatten(1), *layer.output)
            gate_up = linear(self._norm(hidden, layer.mlp_norm), *layer.gate_up)
            gate, up = gate_up.chunk(2, dim=1)
            hidden += linear(silu(gate) * up, *layer.down)
            if index < deepstack.shape[1]:
                hidden.index_add_(0, batch.image_indices, deepstack[:, index])
        last = hidden.index_select(0, batch.logit_indices)
        return linear(self._norm(last, weights.norm), *weights.head)

    def _project(self, hidden: Tensor, layer: LayerWeights) -> tuple[Tensor, Tensor]:
        """Return the query and key heads as one tensor, and the value heads as another."""
        heads = linear(self._norm(hidden, layer.attention_norm), *layer.qkv)
        heads = heads.unflatten(1, (-1, self._head_size))
        query_key, value = heads[:, : -self._kv_heads], heads[:, -self._kv_heads :]
        if layer.query_norm is None or layer.key_norm is None:
            return query_key, value
        query, key = query_key.split([self._weights.heads, self._kv_heads], dim=1)
        normed = self._norm(query, layer.query_norm), self._norm(key, layer.key_norm)
        return torch.cat(normed, dim=1), value

    def _norm(self, values: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(values, weight.shape, weight, self._weights.epsilon)
