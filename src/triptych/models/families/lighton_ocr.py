"""LightOnOCR: Mistral 3's tower before a Qwen3 model, with no tokens between an image's lines."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from triptych.models.encoders.placeholders import Placeholders
from triptych.models.families.mistral3 import PixtralImages, checked
from triptych.models.family import Family, Recipe
from triptych.models.processor import load_processor


class LightOnOcrImages(PixtralImages):
    """LightOnOCR's images. A last row or column of patches that fills no token is dropped."""

    @property
    def _size_step(self) -> int:
        patch = self.processor.image_processor.patch_size
        return int(patch if isinstance(patch, int) else patch["height"])

    def _frame(self, tall: int, wide: int) -> Placeholders:
        return self._placeholders(tall * wide, stored_grid=(tall, wide))


class LightOnOcr(Family):
    """The LightOnOCR family."""

    title = "LightOnOCR"
    model_types = ("lighton_ocr",)
    encoder_classes = (LightOnOcrImages,)
    language_models = ("qwen3",)
    encoder_modules = ("vision_encoder", "vision_projection")
    page_recipe = Recipe("", dpi=200)

    @cached_property
    def processor(self) -> Any:
        return checked(load_processor(self._folder, self.config), self._folder)
