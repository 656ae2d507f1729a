"""InternVL: a grid of tiles and then an overview, in one run of placeholders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from triptych.media.expansion import Expansion, Tiling
from triptych.models.family import Family, Tile

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class InternVl(Family):
    """The InternVL family in transformers' own format, whose tiles are encoded by themselves."""

    title = "InternVL"
    model_types = ("internvl",)
    language_models = ("qwen2", "qwen3", "llama")
    serves_dynamic_rope = True  # InternVL3 is published with it
    vision_modules = ("vision_tower", "multi_modal_projector")
    tiling = Tiling.SEPARATE

    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        processor = self.processor.image_processor
        return self._frame(
            processor.get_number_of_image_patches(height, width, _options(low_detail))
        )

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import (
            get_optimal_tiled_canvas,
        )

        processor = self.processor.image_processor
        tile = processor.size
        least, most = (1, 1) if low_detail else (processor.min_patches, processor.max_patches)
        wide, tall = get_optimal_tiled_canvas(
            (height, width), (tile.height, tile.width), least, most
        )
        # An image is scaled to its new width first, and only then to its new height.
        return wide * tile.width, max(tall * tile.height, height)

    def largest_size(self, max_pixels: int) -> tuple[int, int]:
        """An image in the shape of one line of tiles gets them all, which a square does not."""
        tiles: int = self.processor.image_processor.max_patches
        height = max(1, math.isqrt(max_pixels // tiles))
        return tiles * height, height

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Expansion | None:
        tiles, left_over = divmod(rows, self._tile_rows)
        return None if left_over else self._frame(tiles)

    def _frame(self, tiles: int) -> Expansion:
        rows = tiles * self._tile_rows
        start, end = self.processor.start_image_token_id, self.processor.end_image_token_id
        return Expansion([start, *[self.image_token_id] * rows, end], rows, tiles=tiles)

    @property
    def _tile_rows(self) -> int:
        """What the model makes of a tile. The processor's own copy of this may be out of date."""
        tile = self.processor.image_processor.size
        patch_height, patch_width = self.config.vision_config.patch_size
        patches = (tile.height // patch_height) * (tile.width // patch_width)
        return round(float(patches * self.config.downsample_ratio**2))

    def _tower_pixels(self, width: int, height: int, low_detail: bool) -> int:
        tile = self.processor.image_processor.size
        return int(self.expand(width, height, low_detail).tiles * tile.height * tile.width)

    def split_into_tiles(self, picture: Image, low_detail: bool) -> list[Tile]:
        options = _options(low_detail)
        inputs = self.processor.image_processor([picture], return_tensors="pt", **options)
        return [{"pixel_values": tile} for tile in inputs["pixel_values"]]

    def embed_tiles(self, model: Any, tiles: Tile) -> Sequence[Tensor]:
        return list(model.model.get_image_features(**tiles, return_dict=True).pooler_output)


def _options(low_detail: bool) -> dict[str, bool]:
    """The stock processor cuts tiles even though published image processors are set not to."""
    return {"crop_to_patches": not low_detail, "do_resize": True}
