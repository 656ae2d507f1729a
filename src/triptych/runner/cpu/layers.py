"""Stand-ins for torch's layers, which compute in tower.c."""

import ctypes
from ctypes import byref, c_int64, c_void_p

import torch
from torch import Tensor, nn

from triptych.runner.cpu.structures import LinearStruct
from triptych.runner.cpu.weights import scratch_for

STORE, STORE_GELU = 0, 2  # of linear.h's `Ending`


class NativeLinear(nn.Module):
    """A stand-in for `nn.Linear` that multiplies its own packed weights."""

    def __init__(self, library: ctypes.CDLL, packed: LinearStruct) -> None:
        super().__init__()
        self.packed = packed
        self.ending = STORE
        self._multiply = library.apply_linear
        self.weight: Tensor
        self.register_buffer("weight", torch.empty(0))  # some models cast inputs to its dtype

    def forward(self, inputs: Tensor) -> Tensor:
        layer, floats = self.packed, inputs.float().contiguous()
        if inputs.shape[-1] != layer.inputs:
            raise RuntimeError(f"a layer of {layer.inputs} inputs got {inputs.shape}")
        outputs = floats.new_empty(*inputs.shape[:-1], layer.outputs)
        rows = inputs.numel() // layer.inputs
        scratch = scratch_for(rows, layer.inputs)
        arguments = _address(floats), c_int64(rows), _address(outputs), self.ending
        self._multiply(byref(layer), *arguments, _address(scratch), torch.get_num_threads())
        return outputs.to(inputs.dtype)


class NativeGelu(nn.Module):
    """A stand-in for the tanh form of GELU."""

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__()
        self._activate = library.apply_gelu

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.float().contiguous()
        outputs = torch.empty_like(inputs)
        count = c_int64(inputs.numel())
        self._activate(_address(inputs), count, _address(outputs), torch.get_num_threads())
        return outputs


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
