"""Qwen2.5-VL: an image keeps its shape, and its tokens have positions along three axes (M-RoPE)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from triptych import v1 as pb
from triptych.media.expansion import Expansion
from triptych.models.family import Family

if TYPE_CHECKING:
    from PIL.Image import Image

LOW_DETAIL_PIXELS = 512 * 512


class Qwen25Vl(Family):
    """The Qwen2.5-VL family, which encodes an image whole, as a grid of patches."""

    title = "Qwen2.5-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    vision_modules = ("visual",)
    grid_name = "image_grid_thw"
    packs_images = True
    position_axes = 3
    runs_on_sglang = True

    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        patch = self.processor.image_processor.patch_size
        wide, tall = self.resized_size(width, height, low_detail)
        return self._of_patches(tall // patch, wide // patch)

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        patch = self.processor.image_processor.patch_size
        merge = self.processor.image_processor.merge_size
        size = self._pixel_bounds(low_detail)
        tall, wide = smart_resize(
            height, width, patch * merge, size["shortest_edge"], size["longest_edge"]
        )
        return wide, tall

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
        frame = self.config.vision_start_token_id, self.config.vision_end_token_id
        start, end = self.processor.tokenizer.convert_ids_to_tokens(frame)
        return f"{start}{super().image_markup}{end}"

    def _pixel_bounds(self, low_detail: bool) -> dict[str, int]:
        """Return the least and the most pixels of an image, which the processor calls edges."""
        size = self.processor.image_processor.size
        most = min(size.longest_edge, LOW_DETAIL_PIXELS) if low_detail else size.longest_edge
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
