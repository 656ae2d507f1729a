"""InternVL: a grid of tiles and then an overview, in one run of placeholders."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from triptych import v1 as pb
from triptych.models.encoders.encoder import Tile, Tiling
from triptych.models.encoders.image import ImageEncoder
from triptych.models.encoders.pixels import AS_BYTES
from triptych.models.encoders.placeholders import Placeholders
from triptych.models.family import Family

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

MOST_TILES = 128  # the processor's search for a grid takes the square of this in steps


class InternVlImages(ImageEncoder):
    """InternVL's images, whose tiles are encoded by themselves."""

    tiling = Tiling.SEPARATE
    option_names = ("crop_to_patches", "min_patches", "max_patches")
    # The HF processor cuts tiles even though published image processors are set not to.
    _crops = True

    def _apply_options(self, options: pb.ProcessorOptions) -> None:
        super()._apply_options(options)
        self._crops = options.crop_to_patches or not options.HasField("crop_to_patches")
        processor = self.processor.image_processor
        if not processor.min_patches <= processor.max_patches <= MOST_TILES:
            raise ValueError(
                f"max_patches must be from min_patches ({processor.min_patches}) to {MOST_TILES}"
            )

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        processor = self.processor.image_processor
        tiles = min(most_rows // self._tile_rows - 1, processor.max_patches)  # and the overview
        if tiles >= processor.min_patches:
            yield pb.ProcessorOptions(max_patches=tiles)

    def _options(self, low_detail: bool) -> dict[str, bool]:
        return {"crop_to_patches": self._crops and not low_detail, "do_resize": True}

    def _expand(self, width: int, height: int, low_detail: bool) -> Placeholders:
        processor = self.processor.image_processor
        return self._frame(
            processor.get_number_of_image_patches(height, width, self._options(low_detail))
        )

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import (
            get_optimal_tiled_canvas,
        )

        processor = self.processor.image_processor
        tile = processor.size
        least, most = processor.min_patches, processor.max_patches
        if low_detail or not self._crops:
            least = most = 1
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

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Placeholders | None:
        tiles, left_over = divmod(rows, self._tile_rows)
        return None if left_over else self._frame(tiles)

    def _frame(self, tiles: int) -> Placeholders:
        rows = tiles * self._tile_rows
        start, end = self.processor.start_image_token_id, self.processor.end_image_token_id
        return Placeholders([start, *[self.token_id] * rows, end], rows, tiles=tiles)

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

    def split_into_tiles(self, image: Image, low_detail: bool) -> list[Tile]:
        options = self._options(low_detail)
        inputs = self.processor.image_processor([image], return_tensors="pt", **options, **AS_BYTES)
        return [{"pixel_values": tile} for tile in inputs["pixel_values"]]

    def embed_tiles(self, model: Any, tiles: Tile) -> Sequence[Tensor]:
        return list(model.model.get_image_features(**tiles, return_dict=True).pooler_output)


class InternVl(Family):
    """The InternVL family in transformers' own format."""

    title = "InternVL"
    model_types = ("internvl",)
    encoder_classes = (InternVlImages,)
    language_models = ("qwen2", "qwen3", "llama")
    serves_dynamic_rope = True  # InternVL3 is published with it
    encoder_modules = ("vision_tower", "multi_modal_projector")
