"""Hands the weights and each batch to step.c."""

import ctypes
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from triptych.runner.batch import Batch
from triptych.runner.cpu import structures
from triptych.runner.cpu.adapters import NativeAdapters
from triptych.runner.cpu.compiler import load_library
from triptych.runner.cpu.decoder_weights import DecoderWeights, Embedder, LayerWeights, Projection
from triptych.runner.cpu.weights import pack_linear, scratch_for
from triptych.runner.interface import RunnerInputs
from triptych.runner.tensors import indices_on


class NativeRunner:
    """The runner for a CPU, whose whole step is one call into C.

    It computes in float32 whatever the dtype, which is then that of the KV alone.
    It copies the weights into its own layout, so the HF layers can go once it is checked.
    """

    def __init__(self, inputs: RunnerInputs, more_flags: str = "") -> None:
        weights = DecoderWeights(inputs.model)
        cache = inputs.cache
        _, layer_count, block_size, _, kv_heads, head_size = cache.shape
        shape = f"-DHEAD_SIZE={head_size} -DCACHE_ITEM_SIZE={cache.itemsize}"
        library = load_library("step", f"{shape} {more_flags}")
        self._forward = library.forward
        self._partials_shape = weights.heads, head_size + structures.PARTIAL_FLOATS
        self._embed = Embedder(inputs)
        self._adapters = NativeAdapters(inputs.model)
        self._layers = [_pack_layer(library, layer) for layer in weights.layers]
        self._model = structures.ModelStruct(
            layers=(structures.LayerStruct * layer_count)(*self._layers),
            norm=weights.norm,
            head=pack_linear(library, *weights.head),
            cache=cache,
            layer_count=layer_count,
            block_size=block_size,
            heads=weights.heads,
            kv_heads=kv_heads,
            epsilon=weights.epsilon,
            scale=weights.scale,
        )
        # The widths of two scratch buffers: for a linear layer's inputs, and for its outputs.
        first = self._layers[0]
        self._narrow = max(each.inputs for each in (first.qkv, first.output, first.down))
        self._wide = max(first.qkv.outputs, first.gate_up.outputs)

    @property
    def weight_bytes(self) -> int:
        """What one step reads of them."""
        linears = [each for layer in self._layers for each in layer.values.values()]
        packed = [
            each
            for each in (*linears, self._model.values["head"])
            if isinstance(each, structures.LinearStruct)
        ]
        return sum(each.values["panels"].nbytes for each in packed)

    def __call__(self, batch: Batch) -> Tensor:
        layer_inputs = self._embed(batch)
        tokens = len(batch.token_ids)
        partial_starts = [0, *accumulate(_partial_counts(batch))]
        logits = torch.empty(len(batch.logit_indices), self._model.head.outputs)
        rows = max(tokens, len(logits))  # a token may give logits twice
        step = structures.StepStruct(
            **layer_inputs._asdict(),
            slots=batch.slot_mapping,
            block_tables=batch.block_tables,
            query_starts=batch.query_starts,
            context_ends=batch.context_ends,
            image_indices=batch.image_indices,
            logit_indices=batch.logit_indices,
            narrow=torch.empty(rows, self._narrow),
            prepared=scratch_for(rows, self._narrow),
            wide=torch.empty(tokens, self._wide),
            partials=torch.empty(partial_starts[-1], *self._partials_shape),
            partial_starts=indices_on(logits.device, partial_starts),
            logits=logits,
            tokens=tokens,
            sequences=batch.block_tables.shape[0],
            table_width=batch.block_tables.shape[1],
            image_tokens=layer_inputs.deepstack.shape[0],
            deepstack_depth=layer_inputs.deepstack.shape[1],
            logit_count=len(logits),
            drafting=batch.drafting,
            adapters=self._adapters.for_step(batch.adapters),
        )
        self._forward(ctypes.byref(self._model), ctypes.byref(step), torch.get_num_threads())
        return logits


def _partial_counts(batch: Batch) -> Iterator[int]:
    """An answer has a result for each of its tokens and each part of its keys."""
    for index, (new, keys) in enumerate(
        zip(batch.query_lengths, batch.context_lengths, strict=True)
    ):
        is_answer = new == 1 or index < batch.drafting
        yield new * -(-keys // structures.KEYS_IN_A_PART) if is_answer else 0


def _pack_layer(library: ctypes.CDLL, layer: LayerWeights) -> structures.LayerStruct:
    fields = dict(vars(layer))
    for name, value in vars(layer).items():
        if isinstance(value, Projection):
            fields[name] = pack_linear(library, *value)
    return structures.LayerStruct(**fields)
