"""LLaVA-NeXT: an overview, then the rows of a grid of tiles, each ended by a newline embedding."""

from typing import Any

from transformers.image_processing_utils import select_best_resolution

from triptych.models.family import Expansion, Family, Features


class LlavaNext(Family):
    title = "LLaVA-NeXT"
    model_types = ("llava_next",)
    # Both halves keep `image_newline`, one vector, because the stock initialiser insists on it.
    vision_modules = ("vision_tower", "multi_modal_projector")

    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        vision = self.config.vision_config
        if low_detail:
            patches = (vision.image_size // vision.patch_size) ** 2
            class_tokens = self.processor.num_additional_image_tokens
            dropped = self.config.vision_feature_select_strategy == "default"
            return self._placeholders(patches + class_tokens - dropped + 1)
        tall, wide = select_best_resolution((height, width), self.config.image_grid_pinpoints)
        tiles = 1 + tall * wide // vision.image_size**2
        return self._placeholders(self._count_rows(width, height), tiles=tiles)

    def embed(self, model: Any, inputs: Any, low_detail: bool) -> list[Features]:
        if not low_detail:
            return super().embed(model, inputs, low_detail)
        from transformers import LlavaModel

        # The overview alone. LLaVA-1.5's method reads single tiles with the same two modules.
        overviews = LlavaModel.get_image_features(
            model.model, inputs["pixel_values"][:, 0], return_dict=True
        ).pooler_output
        with_newlines, _ = model.model.pack_image_features(
            [overview[None] for overview in overviews],
            inputs["image_sizes"],
            self.config.vision_feature_select_strategy,
            model.model.image_newline,
        )
        return [(embeddings,) for embeddings in with_newlines]
