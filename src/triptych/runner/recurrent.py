"""Runs transformers' recurrent layers on states that lie in the paged pool.

The HF layer does the arithmetic, with the makers' kernels where they are installed. It takes a
rectangular batch, so all of a step's answers go through it in one call, and each prompt in another.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor

from triptych.memory.layout import RecurrentState
from triptych.runner.batch import Batch
from triptych.runner.interface import RunnerInputs

# Passes a step's `[tokens, hidden size]` through one HF recurrent module, and stores its states.
RecurrentStep = Callable[[Any, Tensor], Tensor]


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


class StateTensors:
    """One of the two tensors of a state, for each of a step's sequences and each layer.

    It is addressed in pieces of `unit` floats, or of less if those would cross a row's edge.
    """

    def __init__(
        self, inputs: RunnerInputs, batch: Batch, shape: tuple[int, ...], start: int, unit: int
    ) -> None:
        rows, state_rows = _float_rows(inputs), cast(Tensor, batch.state_rows)
        layers, size = len(inputs.layout.state_layers), math.prod(shape)
        piece = math.gcd(rows.shape[1], start, unit)
        per_row = rows.shape[1] // piece
        of_state = state_rows.unsqueeze(2) * per_row + torch.arange(per_row, device=rows.device)
        own = of_state.flatten(1).narrow(1, start // piece, layers * size // piece)
        self._shape = shape
        self.pieces = rows.view(-1, piece)
        # [layers, sequences, pieces of a tensor]
        self.indices = own.unflatten(1, (layers, -1)).transpose(0, 1).contiguous()

    def load(self, layer: int, sequences: slice = slice(None)) -> Tensor:
        indices = self.indices[layer, sequences].flatten()
        return self.pieces.index_select(0, indices).view(-1, *self._shape)

    def store(self, values: Tensor, layer: int, sequences: slice = slice(None)) -> None:
        pieces = values.float().reshape(-1, self.pieces.shape[1])
        self.pieces.index_copy_(0, self.indices[layer, sequences].flatten(), pieces)


class PagedStates:
    """One step's view of the recurrent states. Here a `layer` counts only the recurrent ones.

    A sequence's state is its layers' recurrent tensors and then their convolutions' last inputs,
    end to end, and cut into rows. In that order, no head of a published model crosses a row's edge.
    """

    def __init__(self, inputs: RunnerInputs, batch: Batch) -> None:
        state = cast(RecurrentState, inputs.layout.state)
        if batch.blank_state_rows is not None:
            _float_rows(inputs).index_fill_(0, batch.blank_state_rows, 0)
        convolution_size, recurrent_size = state.sizes
        head_size = recurrent_size // state.recurrent_shape[0]
        start = recurrent_size * len(inputs.layout.state_layers)
        self._query_lengths = batch.query_lengths
        self.recurrent = StateTensors(inputs, batch, state.recurrent_shape, 0, head_size)
        self.convolution = StateTensors(
            inputs, batch, state.convolution_shape, start, convolution_size
        )

    def of_layer(self, layer: int) -> RecurrentStep:
        return partial(self._run, layer)

    def _run(self, layer: int, module: Any, hidden: Tensor) -> Tensor:
        outputs, first, start = [], 0, 0
        for length, equal in groupby(self._query_lengths):
            count = len(list(equal))
            rectangle = hidden.narrow(0, start, count * length).unflatten(0, (count, length))
            place = layer, slice(first, first + count)
            convolution = self.convolution.load(*place).to(hidden.dtype).mT.contiguous()
            state = LayerState(convolution, self.recurrent.load(*place))
            outputs.append(type(module).forward(module, rectangle, cache=state).flatten(0, 1))
            self.convolution.store(state.convolution.mT, *place)
            self.recurrent.store(state.recurrent, *place)
            first, start = first + count, start + count * length
        return torch.cat(outputs)


def _float_rows(inputs: RunnerInputs) -> Tensor:
    return inputs.cache.flatten(1).view(torch.float32)
