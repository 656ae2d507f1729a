"""Puts tower.c's layers into a vision tower of any family."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from triptych.runner.cpu.compiler import load_library
from triptych.runner.cpu.layers import STORE, STORE_GELU, NativeGelu, NativeLinear, native_attention
from triptych.runner.cpu.weights import multiplies_bfloat16, pack_linear
from triptych.runner.fast_paths import TOLERANCES, FastPaths, check_close, relative_errors

ATTENTION = "triptych_native"


def use_native_layers(model: nn.Module, paths: FastPaths) -> None:
    weight = next(model.parameters())
    if weight.is_cpu and weight.dtype != torch.float16:
        paths.attempt("native vision layers", lambda: _replace_layers(model, load_library("tower")))


def _replace_layers(model: Any, library: ctypes.CDLL) -> None:
    """Replace every layer that has a native form. If one fails its check, none is replaced."""
    if getattr(model, "is_quantized", False):
        raise NotImplementedError("the tower's layers are quantised")
    # The patches then come out token by token. Otherwise every layer norm transposes a copy.
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.to(memory_format=torch.channels_last)
    if next(model.parameters()).dtype == torch.bfloat16 and multiplies_bfloat16(library):
        return  # torch's oneDNN has kernels for such a processor, and for its AMX
    replacements = [
        (parent, name, native)
        for parent in model.modules()
        for name, child in parent.named_children()
        if (native := _checked_replacement(child, library))
    ]
    _check_attention(library)
    for parent, name, native in replacements:
        setattr(parent, name, native)
    model.float()  # what is left is small, and this processor is slow at any other type
    for module in model.modules():
        if dict(module.named_children()).keys() == {"fc1", "activation_fn", "fc2"}:
            _fuse_activation(module)
    if model.config.vision_config._attn_implementation == "sdpa":
        model.config.vision_config._attn_implementation = ATTENTION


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


def _check_attention(library: ctypes.CDLL) -> None:
    query, key, value = _random(3, 2, 3, 150, 24)
    expected = nn.functional.scaled_dot_product_attention(query, key, value, scale=0.05)
    found = native_attention(library, query, key, value, 0.05)
    check_close("outputs", found.flatten(0, 1), expected.transpose(1, 2).flatten(0, 1))


def _random(*shape: int) -> Tensor:
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_alike = query.shape == key.shape == value.shape
    has_bias = attention_mask is not None or options.get("position_bias") is not None
    if has_bias or is_causal or not is_alike:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return native_attention(load_library("tower"), query, key, value, scale), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
