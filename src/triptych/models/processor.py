"""Loads a checkpoint's own processor, with or without torch."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoProcessor, ProcessorMixin

from triptych.errors import StartupError


def load_processor(folder: Path) -> Any:
    # Video processors need torchvision, and we serve no video. `False` stands in for one, which
    # the class check would refuse.
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        try:
            return AutoProcessor.from_pretrained(folder, video_processor=False)
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot load the processor in {folder}: {error}") from error
