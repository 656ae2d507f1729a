"""Sends each layer's attention to the rows that hold its keys and values."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from triptych.memory.layout import SharedKv, WindowKv
from triptych.runner.batch import Batch
from triptych.runner.interface import AttentionFactory, RunnerInputs, StepAttention


class LayerAttention:
    """One step's attention for a whole model: over the blocks, and over each lane of the window."""

    def __init__(self, inputs: RunnerInputs, batch: Batch, attention: AttentionFactory) -> None:
        self._layout = inputs.layout
        horizons = batch.horizons if self._layout.is_full_bidirectional else None
        self._full = attention(inputs.cache, replace(batch, horizons=horizons))
        self._lanes: list[StepAttention] = []
        if batch.window_tables is not None and (windowed := self._layout.window_kv):
            blocks = self._as_window_blocks(inputs.cache, windowed)
            slots = _window_slots(batch, batch.window_tables, self._layout.block_size)
            self._lanes = [
                attention(blocks, replace(batch, block_tables=tables, slot_mapping=lane_slots))
                for tables, lane_slots in zip(batch.window_tables, slots, strict=True)
            ]

    def __call__(
        self, layer: int, query: Tensor, entries: Tensor | None, scale: float, window: int | None
    ) -> Tensor:
        """As a `StepAttention`, but `layer` counts within the model."""
        layout = self._layout
        if isinstance(kind := layout.layers[layer], SharedKv):
            layer = kind.source_layer
        if layer not in layout.window_layers:
            return self._full(layout.full_layers.index(layer), query, entries, scale, window)
        if window != layout.window:
            raise ValueError(f"layer {layer} has a window of {window}, but keeps {layout.window}")
        lane, in_lane = divmod(layout.window_layers.index(layer), layout.layers_per_lane)
        return self._lanes[lane](in_lane, query, entries, scale, window)

    def _as_window_blocks(self, cache: Tensor, windowed: WindowKv) -> Tensor:
        layout = self._layout
        shape = layout.layers_per_lane, layout.block_size, 2, windowed.kv_heads, windowed.head_size
        return cache.flatten(1).narrow(1, 0, math.prod(shape)).view(-1, *shape)


def _window_slots(batch: Batch, tables: Tensor, block_size: int) -> Tensor:
    """Return `[lanes, tokens]`. It is worked out on the device, so that a graph can replay it."""
    tokens = torch.arange(len(batch.token_ids), device=tables.device)
    query_ends = batch.query_starts.narrow(0, 1, len(batch.query_lengths))
    sequences = torch.searchsorted(query_ends, tokens, right=True)
    in_sequence = tokens + (batch.context_ends - query_ends).index_select(0, sequences)
    return tables[:, sequences, in_sequence // block_size] * block_size + in_sequence % block_size
