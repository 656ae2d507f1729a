"""Loads the vision half or the language half of a stock transformers model."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint


def load_vision_half(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    dropped = [f"model.{checkpoint.family.language_module}", "lm_head"]
    return _load_without(dropped, checkpoint, dtype=dtype).to(device)


def load_language_half(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, attention: str
) -> Any:
    dropped = [f"model.{name}" for name in checkpoint.family.vision_modules]
    implementation = {"text_config": attention}
    model = _load_without(dropped, checkpoint, dtype=dtype, attn_implementation=implementation)
    return model.to(device)


def load_skeleton(checkpoint: Checkpoint) -> Any:
    """Build the stock model with no weights, for its shapes and its methods."""
    with torch.device("meta"):
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(checkpoint.config)](checkpoint.config)


def _load_without(dropped: Iterable[str], checkpoint: Checkpoint, **options: Any) -> Any:
    """Load the stock model without the `dropped` submodules, which are never allocated."""
    stock = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(checkpoint.config)]
    prefixes = (*dropped, *(f"model.{name}" for name in checkpoint.family.unused_modules))

    def build(model: Any, config: Any) -> None:
        stock.__init__(model, config)  # on the meta device, so nothing is allocated yet
        for path in prefixes:
            parent, _, name = path.rpartition(".")
            delattr(model.get_submodule(parent), name)
        if "lm_head" in prefixes:
            model.all_tied_weights_keys = {}

    # Under any other name and module, transformers skips the renames that older checkpoints need
    # and leaves weights random without an error.
    half: Any = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
    folder = checkpoint.weight_files[0].parent
    try:
        model, report = half.from_pretrained(folder, output_loading_info=True, **options)
    except Exception as error:  # safetensors and transformers raise many kinds
        raise StartupError(f"cannot load the weights of {checkpoint.name}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise StartupError(f"{checkpoint.name} lacks {len(missing)} weights, such as {missing[0]}")
    return model.eval().requires_grad_(False)
