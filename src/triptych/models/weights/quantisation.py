"""Decides how transformers is to load stored tensors, so that none is read as plain by mistake."""

import math
from typing import Any

from transformers.quantizers import AutoHfQuantizer

from triptych.models.weight_files import StoredTensor

PLAIN_TYPES = ("F64", "F32", "BF16", "F16")
# What a checkpoint may hold that plain layers do without: buffers that a model now works out by
# itself, and the scales of activations and of the KV, which stay unquantised.
UNNEEDED_TENSORS = (
    "position_ids",
    "inv_freq",
    "activation_scale",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    ".k_scale",
    ".v_scale",
)
# transformers can turn these into plain layers as it loads, on any device and with no kernels.
DEQUANTISED_METHODS = ("fp8", "compressed-tensors")


def is_quantised(name: str, stored: StoredTensor, parameter: Any, has_config: bool) -> bool:
    """Whether a stored tensor is a quantised weight, or a scale or the like that belongs to one.

    `parameter` is what it goes into in the plain model, or None if there is no such thing.
    """
    if parameter is not None:
        return bool(parameter.is_floating_point()) and stored.dtype not in PLAIN_TYPES
    return has_config and not name.endswith(UNNEEDED_TENSORS)


def loading_config(quantisation: dict[str, Any], stored: dict[str, StoredTensor]) -> dict[str, Any]:
    """The `quantization_config` to load quantised tensors with, or else a `ValueError`.

    transformers would load each case that is refused here, and give wrong weights.
    """
    if not quantisation:
        raise ValueError("its config.json has no quantization_config")
    method = quantisation.get("quant_method")
    if not AutoHfQuantizer.supports_quant_method(quantisation):
        raise ValueError(f"transformers does not know the method {method!r}")
    if method in DEQUANTISED_METHODS:
        check_has_scales(stored)
    if method == "fp8":
        _check_fp8_layout(stored, quantisation.get("weight_block_size"))
    return quantisation | {"dequantize": True} if method in DEQUANTISED_METHODS else quantisation


def check_has_scales(stored: dict[str, StoredTensor]) -> None:
    """Raise `ValueError` for a quantised weight whose layer has no scale."""
    scaled_layers = {_layer(name) for name in stored if _is_weight_scale(name)}
    for name, tensor in stored.items():
        is_weight = name.endswith(("weight", "weight_packed", "_proj"))  # the last: stacked experts
        if is_weight and tensor.dtype not in PLAIN_TYPES and _layer(name) not in scaled_layers:
            raise ValueError(f"{name} has no scale")


def _check_fp8_layout(stored: dict[str, StoredTensor], block: list[int] | None) -> None:
    for name, tensor in stored.items():
        if tensor.dtype != "F8_E4M3":
            continue
        if not (scales := stored.get(f"{name}_scale_inv")):
            raise ValueError(f"transformers finds a scale only under the name {name}_scale_inv")
        # It spreads the scales evenly, whereas the last block was cut short when they were made.
        sides = zip(tensor.shape[-2:], block or (), strict=False)
        if math.prod(scales.shape) > 1 and any(side > size and side % size for side, size in sides):
            raise ValueError(f"{name} is not a whole number of {block} blocks")


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _is_weight_scale(name: str) -> bool:
    last = name.rpartition(".")[2]
    return "scale" in last and not last.startswith(("input", "activation"))
