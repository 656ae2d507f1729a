"""PaddleOCR-VL: a grid of patches, read by an ERNIE 4.5 language model with M-RoPE."""

from __future__ import annotations

from typing import Any, ClassVar

from triptych.models.families.grid import GridFamily, GridImages
from triptych.models.family import Recipe


class PaddleOcrImages(GridImages):
    """PaddleOCR-VL's images."""

    def _smart_resize(
        self, height: int, width: int, factor: int, min_pixels: int, max_pixels: int
    ) -> tuple[int, int]:
        from transformers.models.paddleocr_vl.image_processing_pil_paddleocr_vl import smart_resize

        tall, wide = smart_resize(height, width, factor, min_pixels, max_pixels)
        return tall, wide

    @property
    def _merged_side(self) -> int:
        return 1  # its projector merges them

    def _tower_indices(self, tower: Any, grid: Any) -> dict[str, Any]:
        interpolation = self._interpolation(tower.vision_model.embeddings, grid)
        return super()._tower_indices(tower, grid) | interpolation


class PaddleOcrVl(GridFamily):
    """The PaddleOCR-VL family."""

    title = "PaddleOCR-VL"
    model_types = ("paddleocr_vl",)
    encoder_classes = (PaddleOcrImages,)
    language_models = ("paddleocr_vl_text",)
    # Given a window, the HF model's mask ignores it while its cache keeps to it.
    refused_options = ("sliding_window",)
    encoder_modules = ("visual", "projector")
    page_recipe = Recipe("OCR:")
    runs_on_sglang = True
    sglang_config: ClassVar[dict[str, Any]] = {"rope_is_neox_style": True}
