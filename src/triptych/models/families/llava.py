"""LLaVA-1.5: every image is one tile."""

from triptych.media.expansion import Expansion
from triptych.models.family import Family


class Llava(Family):
    """The LLaVA-1.5 family, in which every image takes the same number of tokens."""

    title = "LLaVA-1.5"
    model_types = ("llava",)
    vision_modules = ("vision_tower", "multi_modal_projector")

    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        return self._placeholders(self._count_rows(width, height))

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Expansion | None:
        side = self.config.vision_config.image_size
        expansion = self._expand(side, side, low_detail=False)
        return expansion if expansion.rows == rows else None
