"""What the families share whose images keep their shape, with positions along three axes."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.encoders.encoder import Features
from triptych.models.encoders.image import LOW_DETAIL_SIDE, ImageEncoder
from triptych.models.encoders.pixels import AS_BYTES, PIXELS, upload
from triptych.models.encoders.placeholders import Placeholders
from triptych.models.family import Family
from triptych.protocol.processor_options import merged
from triptych.protocol.ranges import positions_of

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

IMAGE_TYPE, VIDEO_TYPE = 1, 2  # in transformers' mm_token_type_ids


class GridImages(ImageEncoder):
    """Images that are encoded whole, as a grid of patches, between a least and a most pixels."""

    grid_name = "image_grid_thw"
    packs_images = True
    option_names = ("min_pixels", "max_pixels", "size.shortest_edge", "size.longest_edge")
    _least_asked_pixels = 0  # unlike the checkpoint's own minimum, it never gives way

    def standard_options(self, options: pb.ProcessorOptions) -> pb.ProcessorOptions:
        standard = merged(pb.ProcessorOptions(), options)
        for name, bound in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            if pixels := getattr(standard, name):
                setattr(standard.size, bound, pixels)
                standard.ClearField(name)  # type: ignore[arg-type]
        return standard

    def _apply_options(self, options: pb.ProcessorOptions) -> None:
        super()._apply_options(options)
        processor = self.processor.image_processor
        if not processor.do_resize:
            raise ValueError("this checkpoint's processor has do_resize off")
        least, most = options.size.shortest_edge, processor.size.longest_edge
        if least > most:
            raise ValueError(f"min_pixels is {least}, but max_pixels is only {most}")
        self._least_asked_pixels = least

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        processor = self.processor.image_processor
        row_pixels = self._frames * (processor.patch_size * processor.merge_size) ** 2
        # The first nearly always fits, but the processor rounds some sides up.
        for rows in range(min(most_rows, processor.size.longest_edge // row_pixels), 0, -1):
            if rows * row_pixels < self._least_asked_pixels:
                raise InvalidRequest(
                    f"min_pixels asks for more than its {most_rows} tokens (--max-image-tokens)"
                )
            yield pb.ProcessorOptions(size=pb.SizeBounds(longest_edge=rows * row_pixels))

    def _expand(self, width: int, height: int, low_detail: bool) -> Placeholders:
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

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Placeholders | None:
        merge: int = self.config.vision_config.spatial_merge_size
        match stored_grid:
            case (1, tall, wide) if tall > 0 and tall % merge == wide % merge == 0:
                if tall * wide == rows * merge**2:
                    return self._of_patches(tall, wide)
        return None

    def _of_patches(self, tall: int, wide: int) -> Placeholders:
        grid = pb.Grid(temporal_patches=1, height_patches=tall, width_patches=wide)
        rows = tall * wide // self.config.vision_config.spatial_merge_size**2
        return self._placeholders(rows, grid=grid, stored_grid=_axes(grid))

    @property
    def string_markup(self) -> str:
        start, end = self.processor.tokenizer.convert_ids_to_tokens(self._frame_token_ids)
        return f"{start}{super().string_markup}{end}"

    @property
    def _frame_token_ids(self) -> tuple[int, int]:
        """The tokens that a chat template writes before and after an image."""
        return self.config.vision_start_token_id, self.config.vision_end_token_id

    @property
    def _frames(self) -> int:
        """How many times the processor's bounds count each pixel of an image."""
        return 1

    def _pixel_bounds(self, low_detail: bool) -> dict[str, int]:
        """Return the least and the most pixels of an image, which the processor calls edges."""
        size = self.processor.image_processor.size
        most = size.longest_edge
        if low_detail:
            most = min(most, self._frames * LOW_DETAIL_SIDE**2)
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
            and (span.start == 0 or token_ids[span.start - 1] != self.token_id)
        )

    def _tower_pixels(self, width: int, height: int, low_detail: bool) -> int:
        return math.prod(self.resized_size(width, height, low_detail))

    def preprocess(self, images: list[Image], low_detail: bool) -> Any:
        size = self._pixel_bounds(low_detail)
        return self.processor.image_processor(images, size=size, return_tensors="pt", **AS_BYTES)

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        return [(each,) for each in self._run_tower(model, inputs).pooler_output]

    def _run_tower(self, model: Any, inputs: Any) -> Any:
        """The tower would work out its indices on the device, and then wait for their sizes."""
        indices = self._tower_indices(model.model.visual, inputs[self.grid_name])
        for name, value in indices.items():
            if not isinstance(value, int):
                indices[name] = upload(value, inputs[PIXELS].device)
        return model.model.get_image_features(**inputs, **indices, return_dict=True)

    def _tower_indices(self, tower: Any, grid: Tensor) -> dict[str, Any]:
        """By the names under which transformers takes them ready-made."""
        from transformers import vision_utils

        starts = vision_utils.get_vision_cu_seqlens(grid)
        return {
            "position_ids": vision_utils.get_vision_position_ids(grid, self._merged_side),
            "cu_seqlens": starts,
            "max_seqlen": int(starts.diff().max()),
        }

    @property
    def _merged_side(self) -> int:
        """The side of the squares of patches that follow one another in the tower."""
        return int(self.config.vision_config.spatial_merge_size)

    def _interpolation(self, owner: Any, grid: Tensor) -> dict[str, Tensor]:
        """How the module that owns a table of learned positions stretches it over the grid."""
        from transformers import vision_utils

        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            owner.num_grid_per_side,
            owner.interpolation_mode,
            owner.interpolation_align_corners,
            self._merged_side,
        )
        return {"interp_indices": indices, "interp_weights": weights}


class GridFamily(Family):
    """A family whose tokens have positions along three axes (M-RoPE)."""

    position_axes = 3

    def positions(self, model: Any, prompt: pb.Prompt) -> list[list[int]]:
        from transformers import BatchFeature

        token_ids = np.array([list(prompt.token_ids)], dtype=np.int64)
        token_types = np.zeros_like(token_ids)
        for image in prompt.images:
            token_types[0, positions_of(image.spans)] = VIDEO_TYPE if image.modality else IMAGE_TYPE
        stills = [image.grid for image in prompt.images if not image.modality]
        inputs: dict[str, Any] = {
            "input_ids": token_ids,
            "mm_token_type_ids": token_types,
            "image_grid_thw": np.array(list(map(_axes, stills)), np.int64),
        }
        if videos := [image.grid for image in prompt.images if image.modality]:
            seconds = [grid.seconds_per_temporal_patch for grid in videos]
            inputs["video_grid_thw"] = np.array(list(map(_axes, videos)), np.int64)
            inputs["second_per_grid_ts"] = np.array(seconds, np.float32)
        positions, _ = model.model.get_rope_index(**BatchFeature(inputs, tensor_type="pt"))
        return list(positions[:, 0].tolist())


def _axes(grid: pb.Grid) -> tuple[int, int, int]:
    return grid.temporal_patches, grid.height_patches, grid.width_patches
