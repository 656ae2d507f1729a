"""DeepSeek-OCR-2: a large image's tiles, an overview and a separator, for a model with experts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers import BatchFeature

from triptych import v1 as pb
from triptych.models.encoders.encoder import Features
from triptych.models.encoders.image import ImageEncoder
from triptych.models.encoders.pixels import AS_BYTES, PIXELS, Normalisation
from triptych.models.encoders.placeholders import Placeholders
from triptych.models.family import Family, Recipe
from triptych.models.processor import load_processor

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

MOST_TILES = 64  # the processor's search among grids takes the square of this


class DeepseekOcr2Images(ImageEncoder):
    """DeepSeek-OCR-2's images. Tiles and overview differ in size, so an image is encoded whole."""

    # Not crop_to_patches: without tiles, transformers miscounts the overview's tokens.
    option_names = ("min_patches", "max_patches")

    def _apply_options(self, options: pb.ProcessorOptions) -> None:
        super()._apply_options(options)
        if not 1 <= self._tiling["min_patches"] <= self._tiling["max_patches"] <= MOST_TILES:
            raise ValueError(f"min_patches and max_patches must ascend, from 1 to {MOST_TILES}")

    @property
    def _tiling(self) -> dict[str, Any]:
        own = self.processor.image_processor
        return {"min_patches": own.min_patches, "max_patches": own.max_patches}

    @property
    def _sides(self) -> tuple[int, int]:
        """Of the overview, and of a tile."""
        return self.processor.image_processor.size.height, self.processor.image_processor.tile_size

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        for most in range(self._tiling["max_patches"] - 1, 0, -1):
            least = min(most, self._tiling["min_patches"])
            yield pb.ProcessorOptions(min_patches=least, max_patches=most)

    def _count_tiles(self, width: int, height: int, low_detail: bool) -> int:
        if low_detail:
            return 0
        count = self.processor.image_processor.get_number_of_image_patches
        return int(count(height, width, self._tiling)) - 1

    def _rows(self, tiles: int) -> int:
        return int(self.processor._get_num_image_tokens(tiles))

    def _expand(self, width: int, height: int, low_detail: bool) -> Placeholders:
        if not round(min(width, height) * (self._sides[0] / max(width, height))):
            raise ValueError("its shorter side would shrink to nothing")
        return self._placeholders(self._rows(self._count_tiles(width, height, low_detail)))

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Placeholders | None:
        is_possible = rows in map(self._rows, range(MOST_TILES + 1))
        return self._placeholders(rows) if is_possible else None

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        from transformers.models.deepseek_ocr2.image_processing_pil_deepseek_ocr2 import (
            get_optimal_tiled_canvas,
        )

        overview, tile = self._sides
        if not self._count_tiles(width, height, low_detail):
            return overview, overview
        bounds = self._tiling["min_patches"], self._tiling["max_patches"]
        wide, tall = get_optimal_tiled_canvas((height, width), (tile, tile), *bounds)
        return max((wide * tile, tall * tile), (overview, overview), key=math.prod)

    def largest_size(self, max_pixels: int) -> tuple[int, int]:
        tiles = self._tiling["max_patches"]
        side = math.isqrt(max_pixels // tiles)
        return side * tiles, side

    def _tower_pixels(self, width: int, height: int, low_detail: bool) -> int:
        overview, tile = self._sides
        return overview**2 + self._count_tiles(width, height, low_detail) * tile**2

    def preprocess(self, images: list[Image], low_detail: bool) -> Any:
        """`[pixels, channels]`: each image's overview, and then its tiles."""
        overview_alone = {"crop_to_patches": False, "tile_size": self._sides[0]}
        options = overview_alone if low_detail else self._tiling
        inputs = self.processor.image_processor(images, **options, **AS_BYTES)
        counts, tiles = inputs["num_local_patches"], iter(inputs.get("pixel_values_local", ()))
        views = [
            view.numpy().reshape(3, -1).T
            for overview, count in zip(inputs[PIXELS], counts, strict=True)
            for view in (overview, *islice(tiles, count))
        ]
        return BatchFeature({PIXELS: np.concatenate(views), "tiles": counts}, tensor_type="pt")

    def normalised(self, pixels: Tensor, normalisation: Normalisation) -> Tensor:
        return normalisation(pixels.reshape(-1, 3, 1)).view(pixels.shape)

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        (side, tile), counts = self._sides, inputs["tiles"].tolist()
        images = inputs[PIXELS].split([side**2 + count * tile**2 for count in counts])
        features: list[Features] = []
        for pixels, count in zip(images, counts, strict=True):
            overview = pixels.narrow(0, 0, side**2).unflatten(0, (1, side, side))
            tiles = pixels.narrow(0, side**2, count * tile**2).unflatten(0, (count, tile, tile))
            output = model.model.get_image_features(
                overview.movedim(3, 1),
                tiles.movedim(3, 1) if count else None,
                [count],
                return_dict=True,
            )
            features.append((output.pooler_output[0],))
        return features


class DeepseekOcr2(Family):
    """The DeepSeek-OCR-2 family."""

    title = "DeepSeek-OCR-2"
    model_types = ("deepseek_ocr2",)
    encoder_classes = (DeepseekOcr2Images,)
    language_models = ("deepseek_ocr2_text",)
    # Both parts keep `view_separator`, one vector, because the HF initialiser insists on it.
    encoder_modules = ("vision_tower", "multi_modal_projector")
    fits_native_step = False
    page_recipe = Recipe("Free OCR.")

    @cached_property
    def processor(self) -> Any:
        processor = load_processor(self._folder, self.config)
        # The processor has its own bounds on the tiles, which override those in the files.
        vars(processor.image_processor).update(processor.images_kwargs)
        return processor
