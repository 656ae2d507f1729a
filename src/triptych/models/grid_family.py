"""What the families share whose images keep their shape, with positions along three axes."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from triptych import v1 as pb
from triptych.media.expansion import Expansion
from triptych.models.family import LOW_DETAIL_SIDE, Family

if TYPE_CHECKING:
    from PIL.Image import Image


class GridFamily(Family):
    """A family that encodes an image whole, as a grid of patches, and places it with M-RoPE.

    Its processor scales an image to between a least and a most number of pixels.
    """

    grid_name = "image_grid_thw"
    packs_images = True
    position_axes = 3

    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        patch = self.processor.image_processor.patch_size
        wide, tall = self.resized_size(width, height, low_detail)
        return self._of_patches(tall // patch, wide // patch)

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        processor = self.processor.image_processor
        factor = processor.patch_size * processor.merge_size
        if not processor.do_resize:
            if width % factor or height % factor:
                raise ValueError(f"do_resize is off, so each side must be a multiple of {factor}")
            return width, height
        size = self._pixel_bounds(low_detail)
        tall, wide = self._smart_resize(
            height, width, factor, size["shortest_edge"], size["longest_edge"]
        )
        return wide, tall

    @abstractmethod
    def _smart_resize(
        self, height: int, width: int, factor: int, min_pixels: int, max_pixels: int
    ) -> tuple[int, int]:
        """The height and width from the processor's own `smart_resize`. No two round alike."""

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Expansion | None:
        merge: int = self.config.vision_config.spatial_merge_size
        match stored_grid:
            case (1, tall, wide) if tall > 0 and tall % merge == wide % merge == 0:
                if tall * wide == rows * merge**2:
                    return self._of_patches(tall, wide)
        return None

    def _of_patches(self, tall: int, wide: int) -> Expansion:
        grid = pb.Grid(temporal_patches=1, height_patches=tall, width_patches=wide)
        rows = tall * wide // self.config.vision_config.spatial_merge_size**2
        return self._placeholders(rows, grid=grid, stored_grid=_axes(grid))

    @property
    def image_markup(self) -> str:
        start, end = self.processor.tokenizer.convert_ids_to_tokens(self._frame_token_ids)
        return f"{start}{super().image_markup}{end}"

    @property
    def _frame_token_ids(self) -> tuple[int, int]:
        """The tokens that a chat template writes before and after an image."""
        return self.config.vision_start_token_id, self.config.vision_end_token_id

    @property
    def _low_detail_pixels(self) -> int:
        return LOW_DETAIL_SIDE**2

    def _pixel_bounds(self, low_detail: bool) -> dict[str, int]:
        """Return the least and the most pixels of an image, which the processor calls edges."""
        size = self.processor.image_processor.size
        most = min(size.longest_edge, self._low_detail_pixels) if low_detail else size.longest_edge
        return {"shortest_edge": min(size.shortest_edge, most), "longest_edge": most}

    def fits(self, image: pb.ImageLayout, token_ids: Sequence[int]) -> bool:
        merge: int = self.config.vision_config.spatial_merge_size
        frames, tall, wide = _axes(image.grid)
        span = image.spans[0]
        return (
            len(image.spans) == frames == 1
            and tall % merge == wide % merge == 0
            and tall * wide == span.count * merge**2
            # Positions are worked out from runs of placeholders, so two images must not touch.
            and (span.start == 0 or token_ids[span.start - 1] != self.image_token_id)
        )

    def _tower_pixels(self, width: int, height: int, low_detail: bool) -> int:
        return math.prod(self.resized_size(width, height, low_detail))

    def preprocess(self, pictures: list[Image], low_detail: bool) -> Any:
        size = self._pixel_bounds(low_detail)
        return self.processor.image_processor(pictures, size=size, return_tensors="pt")

    def positions(self, model: Any, prompt: pb.Prompt) -> list[list[int]]:
        from transformers import BatchFeature

        token_ids = np.array([list(prompt.token_ids)], dtype=np.int64)
        inputs = {
            "input_ids": token_ids,
            "mm_token_type_ids": (token_ids == self.image_token_id).astype(np.int64),
            "image_grid_thw": np.array([_axes(image.grid) for image in prompt.images], np.int64),
        }
        positions, _ = model.model.get_rope_index(**BatchFeature(inputs, tensor_type="pt"))
        return list(positions[:, 0].tolist())


def _axes(grid: pb.Grid) -> tuple[int, int, int]:
    return grid.temporal_patches, grid.height_patches, grid.width_patches
