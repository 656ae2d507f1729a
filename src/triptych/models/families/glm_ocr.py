"""GLM-OCR: a grid of patches, read by a GLM language model with M-RoPE."""

from __future__ import annotations

from typing import Any, ClassVar

from triptych.models.families.grid import GridFamily, GridImages
from triptych.models.family import Recipe


class GlmOcrImages(GridImages):
    """GLM-OCR's images, which its processor sizes as if each were a short video."""

    @property
    def _frame_token_ids(self) -> tuple[int, int]:
        return self.config.image_start_token_id, self.config.image_end_token_id

    @property
    def _frames(self) -> int:
        """How often the processor repeats an image. Its bounds count the pixels of every copy."""
        return int(self.processor.image_processor.temporal_patch_size)

    def _smart_resize(
        self, height: int, width: int, factor: int, min_pixels: int, max_pixels: int
    ) -> tuple[int, int]:
        from transformers.models.glm46v.image_processing_pil_glm46v import smart_resize

        frames = self._frames
        tall, wide = smart_resize(frames, height, width, frames, factor, min_pixels, max_pixels)
        return tall, wide


class GlmOcr(GridFamily):
    """The GLM-OCR family."""

    title = "GLM-OCR"
    page_recipe = Recipe("Text Recognition:", dpi=200)
    model_types = ("glm_ocr",)
    encoder_classes = (GlmOcrImages,)
    language_models = ("glm_ocr_text",)
    # Given a window, the HF model's mask ignores it while its cache keeps to it.
    refused_options = ("sliding_window",)
    encoder_modules = ("visual",)
    # Each layer has four norms, and RoPE turns neighbouring pairs of a head's values.
    fits_native_step = False
    runs_on_sglang = True
    sglang_config: ClassVar[dict[str, Any]] = {"attention_bias": False}
