"""Loads a checkpoint's own processor, with or without torch."""

import json
from pathlib import Path
from typing import Any

from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

from triptych.errors import StartupError

# The files that may name the processor's class, in the order that `AutoProcessor` reads them.
CLASS_NAME_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "tokenizer_config.json",
    "config.json",
)
# How many tokens each kind of vision tower puts before an image's patches.
CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class WithoutVideo:
    """A mixin that lets a transformers processor take `False` for its video processor.

    Video processors need torchvision, and we serve no video.
    """

    def check_argument_for_proper_class(self, argument_name: str, argument: object) -> None:
        """Accept any component. The HF check would refuse `False`."""


def load_processor(
    folder: Path, config: Any, stand_in: type | None = None, images: Any = None
) -> Any:
    """Load the processor that `AutoProcessor` would, less its video processor.

    A `stand_in` takes the place of the HF class of the same name, and of no other. `images` is a
    class to use for its image processor.
    """
    try:
        if stand_in and (name := _named_class(folder)) not in (None, stand_in.__name__):
            raise ValueError(f"{name} is not supported with this model, only {stand_in.__name__}")
        hf = stand_in or _processor_class(folder, config)
        # transformers reads the class's name, so the subclass keeps it.
        without_video: Any = type(hf.__name__, (WithoutVideo, hf), {})
        parts = {"image_processor": images.from_pretrained(folder)} if images else {}
        processor = without_video.from_pretrained(folder, video_processor=False, **parts)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot load the processor in {folder}: {error}") from error
    # A processor counts an image's tokens from its own copies of some of the config's values.
    # Older checkpoints lack those, and the processor's defaults then miscount.
    if hasattr(processor, "num_additional_image_tokens"):
        _set_patch_counts(processor, config, folder)
    if hasattr(processor, "image_seq_len"):
        _set_tile_tokens(processor, config)
    return processor


def default_chat_template(processor: Any) -> str | None:
    """The checkpoint's chat template, or the one named "default" if it has several."""
    template = processor.chat_template or processor.tokenizer.chat_template
    return template.get("default") if isinstance(template, dict) else template


def _set_patch_counts(processor: Any, config: Any, folder: Path) -> None:
    """Make a processor that writes one token for each patch count as the model does."""
    tower = config.vision_config
    if processor.patch_size not in (None, tower.patch_size):
        raise StartupError(
            f"the processor in {folder} has patch_size {processor.patch_size}, but the model has "
            f"{tower.patch_size}. Is it another model's processor?"
        )
    if processor.image_processor.crop_size is None:  # it counts from this, even if it never crops
        processor.image_processor.crop_size = processor.image_processor.size
    if tower.model_type in CLASS_TOKENS:
        processor.patch_size = tower.patch_size
        processor.vision_feature_select_strategy = config.vision_feature_select_strategy
        processor.num_additional_image_tokens = CLASS_TOKENS[tower.model_type]
    elif processor.patch_size is None:
        raise StartupError(
            f"the processor in {folder} cannot count the tokens of a {tower.model_type} tower. Set "
            "patch_size, vision_feature_select_strategy and num_additional_image_tokens in its "
            "processor_config.json"
        )


def _set_tile_tokens(processor: Any, config: Any) -> None:
    """Make a processor that writes a fixed number of tokens for each tile write the model's."""
    tile_side = processor.image_processor.max_image_size["longest_edge"]
    patches = (tile_side // config.vision_config.patch_size) ** 2
    processor.image_seq_len = patches // config.scale_factor**2


def _processor_class(folder: Path, config: Any) -> Any:
    """Return the class that the checkpoint names, or else the usual one for its model type.

    The two can differ, and `AutoProcessor` has no way to give its choice without loading it.
    """
    name = _named_class(folder)
    named = processor_class_from_name(name) if name else None
    if not named and type(config) not in PROCESSOR_MAPPING:
        raise ValueError("none of its files gives a processor_class that transformers knows")
    return named or PROCESSOR_MAPPING[type(config)]


def _named_class(folder: Path) -> str | None:
    for file_name in CLASS_NAME_FILES:
        path = folder / file_name
        if path.exists() and (name := json.loads(path.read_bytes()).get("processor_class")):
            return str(name)
    return None
