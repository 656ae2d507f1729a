"""LLaVA-1.5: every image is one tile."""

from triptych.models.family import Expansion, Family


class Llava(Family):
    title = "LLaVA-1.5"
    model_types = ("llava",)
    vision_modules = ("vision_tower", "multi_modal_projector")

    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        return self._placeholders(self._count_rows(width, height))
