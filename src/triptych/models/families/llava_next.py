"""LLaVA-NeXT: an overview, then a grid of tiles, with a newline embedding after each line."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from transformers.image_processing_utils import select_best_resolution

from triptych.models.encoders.encoder import Tile, Tiling
from triptych.models.encoders.image import ImageEncoder
from triptych.models.encoders.placeholders import Placeholders
from triptych.models.family import Family

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class LlavaNextImages(ImageEncoder):
    """LLaVA-NeXT's images, whose tiles are encoded apart and then interleaved."""

    tiling = Tiling.INTERLEAVED

    def _expand(self, width: int, height: int, low_detail: bool) -> Placeholders:
        vision = self.config.vision_config
        if low_detail:
            patches = (vision.image_size // vision.patch_size) ** 2
            class_tokens = self.processor.num_additional_image_tokens
            dropped = self.config.vision_feature_select_strategy == "default"
            return self._placeholders(patches + class_tokens - dropped + 1)  # and one newline
        tall, wide = select_best_resolution((height, width), self.config.image_grid_pinpoints)
        tiles = 1 + tall * wide // vision.image_size**2
        return self._placeholders(self._count_rows(width, height), tiles=tiles)

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        tall, wide = select_best_resolution((height, width), self.config.image_grid_pinpoints)
        # The overview is squeezed to a tile's width first, and only then to its height.
        half_resized = self.config.vision_config.image_size, height
        return max((wide, tall), half_resized, key=math.prod)

    def split_into_tiles(self, image: Image, low_detail: bool) -> list[Tile]:
        [tiles] = self.preprocess([image], low_detail)["pixel_values"]
        return [{"pixel_values": tile} for tile in (tiles[:1] if low_detail else tiles)]

    def embed_tiles(self, model: Any, tiles: Tile) -> Sequence[Tensor]:
        from transformers import LlavaModel

        # LLaVA-1.5's method reads single tiles with the same two modules.
        output = LlavaModel.get_image_features(model.model, **tiles, return_dict=True)
        return list(output.pooler_output)

    def interleave(self, model: Any, tiles: Tensor, size: tuple[int, int]) -> Tensor:
        strategy = self.config.vision_feature_select_strategy
        newline = model.model.image_newline
        packed, _ = model.model.pack_image_features([tiles], [size[::-1]], strategy, newline)
        rows: Tensor = packed[0]
        return rows


class LlavaNext(Family):
    """The LLaVA-NeXT family."""

    title = "LLaVA-NeXT"
    model_types = ("llava_next",)
    encoder_classes = (LlavaNextImages,)
    # Both parts keep `image_newline`, one vector, because the HF initialiser insists on it.
    encoder_modules = ("vision_tower", "multi_modal_projector")
