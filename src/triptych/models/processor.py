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


class WithoutVideo:
    """A mixin that lets a transformers processor take `False` for its video processor.

    Video processors need torchvision, and we serve no video.
    """

    def check_argument_for_proper_class(self, argument_name: str, argument: object) -> None:
        """Accept any component. The stock check would refuse `False`."""


def load_processor(folder: Path, config: Any) -> Any:
    """Load the processor that `AutoProcessor` would, less its video processor."""
    try:
        stock = _processor_class(folder, config)
        # transformers reads the class's name, so the subclass keeps it.
        without_video: Any = type(stock.__name__, (WithoutVideo, stock), {})
        return without_video.from_pretrained(folder, video_processor=False)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot load the processor in {folder}: {error}") from error


def _processor_class(folder: Path, config: Any) -> Any:
    """Return the class that the checkpoint names, or else the usual one for its model type.

    The two can differ, and `AutoProcessor` has no way to give its choice without loading it.
    """
    name = _named_class(folder)
    named = processor_class_from_name(name) if name else None
    return named or PROCESSOR_MAPPING[type(config)]


def _named_class(folder: Path) -> str | None:
    for file_name in CLASS_NAME_FILES:
        path = folder / file_name
        if path.exists() and (name := json.loads(path.read_bytes()).get("processor_class")):
            return str(name)
    return None
