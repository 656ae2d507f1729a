"""Runs transformers' recurrent layers on states that lie in the paged pool.

The HF layer does the arithmetic, with the makers' kernels where they are installed. It takes a
rectangular batch, so all of a step's answers go through it in one call, and each prompt in another.
"""

import math
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from triptych.memory.layout import CacheLayout
from triptych.runner.batch import Batch
from triptych.runner.interface import RunnerInputs


class LayerState:
    """Some sequences' states in one layer, with the methods that an HF layer asks of a cache."""

    def __init__(self, convolution: Tensor, recurrent: Tensor) -> None:
        self.convolution = convolution  # [sequences, channels, last inputs]
        self.recurrent = recurrent

    def get_conv_state(self, layer: int, state_idx: int) -> Tensor:
        """For a single token, the HF layer updates this in place."""
        return self.convolution

    def update_conv_state(self, inputs: Tensor, layer: int, **unused: int) -> Tensor:
        """Return the inputs with those that came before them, and keep the last."""
        extended = torch.cat((self.convolution, inputs), dim=2)
        self.convolution = extended.narrow(2, inputs.shape[2], self.convolution.shape[2])
        return extended

    def get_recurrent_state(self, layer: int, state_idx: int) -> Tensor:
        return self.recurrent

    def update_recurrent_state(self, state: Tensor, layer: int) -> None:
        self.recurrent = state

    # The rest is for taking tokens back, which only speculative decoding does.

    def is_recording_past(self, layer: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer: int) -> int:
        return 0

    def increase_count(self, layer: int, state_idx: int) -> None:
        pass


class PagedStates:
    """One step's view of the recurrent states.

    A sequence's state is all its layers' tensors end to end, cut into rows. It is addressed in
    pieces of a size that divides both a tensor and a row, so no piece crosses either's edge.
    """

    def __init__(self, inputs: RunnerInputs, batch: Batch) -> None:
        layout = inputs.layout
        if layout.state is None or batch.state_rows is None:
            raise ValueError("the model has no recurrent layers")
        self._state = layout.state
        self._layers = layout.state_layers
        self._query_lengths = batch.query_lengths
        rows = inputs.cache.flatten(1).view(torch.float32)
        if batch.blank_state_rows is not None:
            rows.index_fill_(0, batch.blank_state_rows, 0)
        piece_size = math.gcd(rows.shape[1], *self._state.sizes)
        self._pieces = rows.view(-1, piece_size)
        self._pieces_per_tensor = [size // piece_size for size in self._state.sizes]
        per_row = rows.shape[1] // piece_size
        in_row = torch.arange(per_row, device=rows.device)
        # [sequences, pieces of a state]
        self._indices = (batch.state_rows.unsqueeze(2) * per_row + in_row).flatten(1)

    def run(self, module: Any, hidden: Tensor) -> Tensor:
        """Pass a step's `[tokens, hidden size]` through one recurrent layer."""
        per_layer = sum(self._pieces_per_tensor)
        first = self._layers.index(module.layer_idx) * per_layer
        indices = self._indices.narrow(1, first, per_layer)
        runs = [(len(list(equal)), length) for length, equal in groupby(self._query_lengths)]
        inputs = hidden.split([count * length for count, length in runs])
        outputs = [
            self._run_rectangle(module, each.unflatten(0, run), own_indices)
            for run, each, own_indices in zip(
                runs, inputs, indices.split([count for count, _ in runs]), strict=True
            )
        ]
        return torch.cat(outputs)

    def _run_rectangle(self, module: Any, hidden: Tensor, indices: Tensor) -> Tensor:
        """`hidden` is `[sequences, tokens, hidden size]`."""
        convolution_at, recurrent_at = indices.split(self._pieces_per_tensor, dim=1)
        state = LayerState(
            self._load(convolution_at, self._state.convolution_shape).to(hidden.dtype),
            self._load(recurrent_at, self._state.recurrent_shape),
        )
        output: Tensor = type(module).forward(module, hidden, cache=state)
        self._store(convolution_at, state.convolution)
        self._store(recurrent_at, state.recurrent)
        return output.flatten(0, 1)

    def _load(self, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self._pieces.index_select(0, indices.flatten()).view(-1, *shape)

    def _store(self, indices: Tensor, values: Tensor) -> None:
        pieces = values.float().reshape(-1, self._pieces.shape[1])
        self._pieces.index_copy_(0, indices.flatten(), pieces)


def use_paged_states(decoder: Any, layout: CacheLayout) -> None:
    """Make a decoder's recurrent layers take a packed batch, with a `paged_states` argument."""
    if layout.state:
        for index in layout.state_layers:
            module = getattr(decoder.layers[index], layout.state.module)
            module.forward = partial(_packed_forward, module)


def _packed_forward(
    module: Any, hidden_states: Tensor, paged_states: PagedStates, **for_attention: Any
) -> Tensor:
    return paged_states.run(module, hidden_states.squeeze(0)).unsqueeze(0)
