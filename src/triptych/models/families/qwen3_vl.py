"""Qwen3-VL: Qwen2.5-VL, plus "deepstack" features that are added inside the first layers."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.media.headers import VideoHeader
from triptych.models.encoders.encoder import Features
from triptych.models.families.qwen2_5_vl import SHARED_DEFAULTS, Qwen25Vl, QwenImages, QwenVideo

if TYPE_CHECKING:
    from torch import Tensor


class Qwen3Images(QwenImages):
    """Qwen3-VL's and Qwen3.5's images. Qwen3-VL's embedding rows also hold deepstack features."""

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        output = self._run_tower(model, inputs)
        return list(zip(output.pooler_output, *output.get("deepstack_features", ()), strict=True))

    def _tower_indices(self, tower: Any, grid: Tensor) -> dict[str, Any]:
        return super()._tower_indices(tower, grid) | self._interpolation(tower, grid)


class Qwen3Video(QwenVideo):
    """Qwen3-VL's and Qwen3.5's videos: each group follows its time, which is written as text."""

    hf_name = "Qwen3VLVideoProcessor"
    defaults: ClassVar[dict[str, Any]] = SHARED_DEFAULTS | {
        "do_sample_frames": True,
        "fps": 2,
        "size": {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32},
        "patch_size": 16,
        "max_video_tokens": 768,
    }

    @property
    def markups(self) -> tuple[str, ...]:
        """Each group gets its own start and end tokens, in place of the template's."""
        return self.string_markup, *super().markups

    def _count_frames(self, header: VideoHeader) -> int:
        settings = self.settings
        if settings.num_frames:
            return int(settings.num_frames)
        wanted = max(header.frames / header.fps * settings.fps, settings.min_frames)
        return int(min(wanted, settings.max_frames, header.frames))

    def _indices(self, header: VideoHeader, count: int) -> NDArray[np.int64]:
        return np.linspace(0, header.frames - 1, count).round().astype(np.int64)

    def _resized_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        """The bounds are on the pixels of all the frames together."""
        settings, side, group = self.settings, self._token_side, self.frames_per_group
        frames = max(frames, group)  # a single one is repeated
        least, most = settings.size["shortest_edge"], settings.size["longest_edge"]
        if settings.cap_pixels_per_frame:
            for_each = min(settings.max_video_tokens * side**2, most // frames)
            most = frames * max(for_each, int(least * 1.05))
        if min(width, height) < side:
            scale = side / min(width, height)
            width, height = int(width * scale), int(height * scale)
        padded = math.ceil(frames / group) * group
        return self._fit(width, height, Fraction(least, padded), Fraction(most, padded))

    def _fits(self, layout: pb.ImageLayout) -> bool:
        grid = layout.grid
        return self._has_runs(layout, grid.temporal_patches) and not grid.seconds_per_temporal_patch


class Qwen3Vl(Qwen25Vl):
    """The Qwen3-VL family, whose embedding rows also hold the deepstack features."""

    title = "Qwen3-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)
    encoder_classes = (Qwen3Images, Qwen3Video)

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        depth = len(self.config.vision_config.deepstack_visual_indexes)
        hidden = self.config.text_config.hidden_size
        return {"embeddings": (hidden,), "deepstack": (depth, hidden)}

    def decoder_arguments(self, image_indices: Tensor, image_rows: Tensor) -> dict[str, Any]:
        _, *deepstack = image_rows.split(self.config.text_config.hidden_size, dim=1)
        return {"visual_pos_masks": image_indices, "deepstack_visual_embeds": deepstack}

    def prepare_decoder(self, decoder: Any) -> None:
        """transformers adds the deepstack features by a mask, for which the host would wait."""
        super().prepare_decoder(decoder)
        decoder._deepstack_process = lambda hidden, at, rows: hidden.index_add_(1, at, rows[None])


class Qwen3VlMoe(Qwen3Vl):
    """Qwen3-VL with a mixture of experts in place of each MLP."""

    title = "Qwen3-VL-MoE"
    model_types = ("qwen3_vl_moe",)
    language_models = ("qwen3_vl_moe_text",)
    fits_native_step = False
