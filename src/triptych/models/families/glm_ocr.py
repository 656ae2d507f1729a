"""GLM-OCR: a grid of patches, read by a GLM language model with M-RoPE."""

from triptych.models.grid_family import GridFamily


class GlmOcr(GridFamily):
    """The GLM-OCR family, whose processor sizes an image as if it were a short video."""

    title = "GLM-OCR"
    model_types = ("glm_ocr",)
    language_models = ("glm_ocr_text",)
    # Given a window, the stock model's mask ignores it while its cache keeps to it.
    refused_options = ("sliding_window",)
    vision_modules = ("visual",)
    # Each layer has four norms, and RoPE turns neighbouring pairs of a head's values.
    fits_fused_steps = False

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
