"""`--quantization int8`, which takes a model that was loaded in 16 bits a layer at a time."""

from typing import Any

import torch
from torch import nn

from triptych.errors import StartupError
from triptych.runner.cpu.compiler import load_library
from triptych.runner.cpu.layers import NativeLinear
from triptych.runner.cpu.weights import Int8Weights, pack_linear
from triptych.runner.fast_paths import check_errors, relative_errors

REFUSAL = "--quantization int8 cannot be used"


def quantise(model: Any, dtype: torch.dtype) -> None:
    """Gives every linear layer 8 bits, and all else `dtype`, but for tables of token embeddings."""
    if getattr(model, "is_quantized", False):
        raise StartupError(f"{REFUSAL}: the checkpoint is quantised already")
    if any(".experts." in name for name, _ in model.named_parameters()):
        raise StartupError(f"{REFUSAL}: it does not cover a model's experts")
    try:
        for name in [name for name, each in model.named_modules() if type(each) is nn.Linear]:
            model.set_submodule(name, _quantised(model.get_submodule(name)).to(dtype))
    except (RuntimeError, ArithmeticError) as error:
        raise StartupError(f"{REFUSAL}: {error}") from None
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and "embed_tokens" in name:
            module.register_forward_hook(lambda _, __, rows: rows.to(dtype))
            continue
        for each in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if each.is_floating_point() and each.itemsize == 2:
                each.data = each.to(dtype)


def is_int8(model: nn.Module) -> bool:
    return any(isinstance(each, NativeLinear) for each in model.modules())


def _quantised(plain: nn.Linear) -> NativeLinear:
    library = load_library("tower")
    native = NativeLinear(library, pack_linear(library, Int8Weights.of(plain.weight), plain.bias))
    inputs = torch.randn(13, plain.in_features, generator=torch.Generator().manual_seed(0))
    checked = slice(1024)
    bias = None if plain.bias is None else plain.bias[checked].float()
    expected = nn.functional.linear(inputs, plain.weight[checked].float(), bias)
    # As one vector, since a layer may have a single output.
    errors = relative_errors(native(inputs)[None, :, checked], expected[None])
    check_errors("outputs", errors, torch.float16)
    return native
