"""Puts tower.c's layers into a vision tower of any family."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh

from triptych.runner.cpu.compiler import load_library
from triptych.runner.cpu.layers import STORE, STORE_GELU, NativeGelu, NativeLinear
from triptych.runner.cpu.tower_attention import NativeAttention
from triptych.runner.cpu.weights import has_amx, multiplies_bfloat16, pack_linear
from triptych.runner.fast_paths import TOLERANCES, FastPaths, check_close, relative_errors


def use_native_layers(model: nn.Module, packs_images: bool, paths: FastPaths) -> bool:
    """Returns whether the tower now has them."""
    weight = next(model.parameters())
    if not weight.is_cpu or weight.dtype == torch.float16:
        return False
    return bool(paths.attempt("native vision layers", lambda: _replace_layers(model, packs_images)))


def _replace_layers(model: Any, packs_images: bool) -> bool:
    """Replace every layer that has a native form. If one fails its check, none is replaced."""
    library, dtype = load_library("tower"), next(model.parameters()).dtype
    if getattr(model, "is_quantized", False):
        raise NotImplementedError("the tower's layers are quantised")
    # The patches then come out token by token. Otherwise every layer norm transposes a copy.
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.to(memory_format=torch.channels_last)
    if dtype == torch.bfloat16 and has_amx(library):
        return False  # torch's oneDNN has kernels for those tiles, and we have none
    replacements = [
        (parent, name, native)
        for parent in model.modules()
        for name, child in parent.named_children()
        if (native := _checked_replacement(child, library))
    ]
    attention = NativeAttention(library, dtype if multiplies_bfloat16(library) else torch.float32)
    attention.check()
    for parent, name, native in replacements:
        setattr(parent, name, native)
    model.float()  # what is left is small, and the kernels take and give float32
    for module in model.modules():
        if dict(module.named_children()).keys() == {"fc1", "activation_fn", "fc2"}:
            _fuse_activation(module)
    attention.use_in(model.config.vision_config, packs_images)
    return True


def _fuse_activation(mlp: Any) -> None:
    """Has the first layer apply GELU as it goes, if the MLP then gives what it gave before."""
    activation = mlp.activation_fn
    if isinstance(activation, NativeGelu) and isinstance(mlp.fc1, NativeLinear):
        inputs = _random(13, mlp.fc1.packed.inputs)
        expected = mlp(inputs)
        mlp.fc1.ending, mlp.activation_fn = STORE_GELU, nn.Identity()
        if not relative_errors(mlp(inputs), expected).max() <= TOLERANCES[torch.float32]:
            mlp.fc1.ending, mlp.activation_fn = STORE, activation


def _checked_replacement(plain: nn.Module, library: ctypes.CDLL) -> nn.Module | None:
    """Return a layer's native form, checked against it on random inputs, or None if it has none."""
    native: nn.Module
    if isinstance(plain, nn.Linear):
        # A tower is bound by arithmetic, and so is faster if it need not widen its weights.
        may_narrow = plain.weight.dtype != torch.float32
        native = NativeLinear(library, pack_linear(library, plain.weight, plain.bias, may_narrow))
        inputs = _random(13, plain.in_features).to(plain.weight.dtype)
    elif isinstance(plain, GELUTanh):
        native, inputs = NativeGelu(library), _random(13, 100)
    else:
        return None
    check_close("outputs", native(inputs), plain(inputs))
    return native


def _random(*shape: int) -> Tensor:
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
