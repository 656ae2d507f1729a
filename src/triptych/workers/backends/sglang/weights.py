"""Checks a checkpoint's weights before SGLang loads them, since it does not check them itself."""

import math
import re
from collections import defaultdict
from typing import Any

from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.weight_files import StoredTensor, read_headers
from triptych.models.weights.names import WeightNames
from triptych.models.weights.quantisation import PLAIN_TYPES, check_has_scales

PACKED_WEIGHT = re.compile(r"\.(qweight|weight_packed)$")
ONE_EXPERT = re.compile(r"experts\.\d+\.(gate|up|down)_proj\.weight$")
STACKED_EXPERTS = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}


def check_weights_are_whole(checkpoint: Checkpoint, skeleton: Any) -> None:
    """Refuse weights that SGLang would leave uninitialised, or take for plain."""
    stored = read_headers(checkpoint.weight_files)
    names = WeightNames(skeleton)
    by_parameter = defaultdict(list)
    for name, tensor in stored.items():
        if "scale" not in name.rpartition(".")[2] or names.of_weight(name) in names.parameters:
            by_parameter[_parameter_of(name, names)].append(tensor)
    for name, parameter in skeleton.named_parameters():
        is_unused_head = checkpoint.task == "embed" and name.startswith("lm_head.")
        if is_unused_head or checkpoint.family.is_of_an_encoder(name):
            continue
        if problem := _shortfall(by_parameter[name], parameter.numel()):
            raise StartupError(f"{checkpoint.name} lacks {problem} {name}")
        if any(tensor.dtype not in PLAIN_TYPES for tensor in by_parameter[name]):
            _check_is_declared_quantised(checkpoint, name)
    try:
        check_has_scales(stored)
    except ValueError as error:
        raise StartupError(f"in {checkpoint.name}, {error}") from None


def _parameter_of(stored: str, names: WeightNames) -> str:
    """SGLang takes experts one by one for any model, and transformers only for some."""
    name = names.of_weight(PACKED_WEIGHT.sub(".weight", stored))
    return ONE_EXPERT.sub(lambda found: f"experts.{STACKED_EXPERTS[found[1]]}", name)


def _shortfall(tensors: list[StoredTensor], needed: int) -> str:
    """What the stored tensors lack of a parameter with `needed` values; empty if nothing."""
    if all(tensor.dtype in PLAIN_TYPES for tensor in tensors):
        lacking = needed - sum(math.prod(tensor.shape) for tensor in tensors)
        return f"{lacking} of the {needed} values of" if lacking > 0 else ""
    # However they are packed, each value has the same whole number of bits.
    return "part of" if 8 * sum(tensor.size_bytes for tensor in tensors) % needed else ""


def _check_is_declared_quantised(checkpoint: Checkpoint, name: str) -> None:
    """SGLang looks in these two places, and otherwise casts quantised values as if plain."""
    in_config = getattr(checkpoint.config, "quantization_config", None)
    if not in_config and not (checkpoint.folder / "hf_quant_config.json").exists():
        raise StartupError(
            f"{name} of {checkpoint.name} is quantised, but the top level of its config.json has "
            "no quantization_config"
        )
