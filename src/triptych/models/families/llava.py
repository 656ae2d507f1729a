"""LLaVA-1.5: every image is one tile."""

from __future__ import annotations

from triptych.models.encoders.image import ImageEncoder
from triptych.models.encoders.placeholders import Placeholders
from triptych.models.family import Family


class LlavaImages(ImageEncoder):
    """LLaVA-1.5's images, which all take the same number of tokens."""

    def _expand(self, width: int, height: int, low_detail: bool) -> Placeholders:
        return self._placeholders(self._count_rows(width, height))

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Placeholders | None:
        side = self.config.vision_config.image_size
        placeholders = self._expand(side, side, low_detail=False)
        return placeholders if placeholders.rows == rows else None


class Llava(Family):
    """The LLaVA-1.5 family."""

    title = "LLaVA-1.5"
    model_types = ("llava",)
    encoder_classes = (LlavaImages,)
    encoder_modules = ("vision_tower", "multi_modal_projector")
