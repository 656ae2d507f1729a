"""Puts tower.c's layers into a vision tower of any family."""

import ctypes
from ctypes import byref, c_int64, c_void_p

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh

from triptych.runner.cpu.compiler import load_library
from triptych.runner.cpu.weights import pack_linear
from triptych.runner.fast_paths import FastPaths, check_close


class NativeLinear(nn.Module):
    """A stand-in for `nn.Linear` that multiplies in C, from its own packed weights."""

    def __init__(self, library: ctypes.CDLL, plain: nn.Linear) -> None:
        super().__init__()
        self._multiply = library.apply_linear
        self._layer = pack_linear(library, plain.weight, plain.bias)
        self.weight = plain.weight.new_empty(0)  # some towers cast their inputs to its dtype

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.contiguous()
        layer = self._layer
        if inputs.dtype != torch.float32 or inputs.shape[-1] != layer.inputs:
            raise RuntimeError(f"a layer of {layer.inputs} inputs got {inputs.shape}")
        outputs = inputs.new_empty(*inputs.shape[:-1], layer.outputs)
        tokens = c_int64(inputs.numel() // layer.inputs)
        threads = torch.get_num_threads()
        self._multiply(byref(layer), _address(inputs), tokens, _address(outputs), threads)
        return outputs


class NativeGelu(nn.Module):
    """A stand-in for the tanh form of GELU, computed in C."""

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__()
        self._activate = library.apply_gelu

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.float().contiguous()
        outputs = torch.empty_like(inputs)
        count = c_int64(inputs.numel())
        self._activate(_address(inputs), count, _address(outputs), torch.get_num_threads())
        return outputs


def use_native_layers(model: nn.Module, paths: FastPaths) -> None:
    weight = next(model.parameters())
    if weight.is_cpu and weight.dtype == torch.float32:
        paths.attempt("native vision layers", lambda: _replace_layers(model, load_library("tower")))


def _replace_layers(model: nn.Module, library: ctypes.CDLL) -> None:
    """Replace every layer that has a native form. If one fails its check, none is replaced."""
    if getattr(model, "is_quantized", False):
        raise NotImplementedError("the tower's layers are quantised")
    replacements = [
        (parent, name, native)
        for parent in model.modules()
        for name, child in parent.named_children()
        if (native := _checked_replacement(child, library))
    ]
    for parent, name, native in replacements:
        setattr(parent, name, native)
    # The patches then come out token by token. Otherwise every layer norm transposes a copy.
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.to(memory_format=torch.channels_last)


def _checked_replacement(plain: nn.Module, library: ctypes.CDLL) -> nn.Module | None:
    """Return a layer's native form, checked against it on random inputs, or None if it has none."""
    native: nn.Module
    if isinstance(plain, nn.Linear):
        native, width = NativeLinear(library, plain), plain.in_features
    elif isinstance(plain, GELUTanh):
        native, width = NativeGelu(library), 100
    else:
        return None
    inputs = 3 * torch.randn(13, width, generator=torch.Generator().manual_seed(0))
    check_close("outputs", native(inputs), plain(inputs))
    return native


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
