"""Qwen2.5-VL: an image keeps its shape, and its tokens have positions along three axes (M-RoPE)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.media.headers import VideoHeader
from triptych.models.encoders.encoder import Encoder, Tile
from triptych.models.encoders.placeholders import LONGEST_SECONDS, SampledVideo
from triptych.models.encoders.video import Frame, VideoEncoder, channels_first, metadata_of
from triptych.models.families.grid import GridFamily, GridImages
from triptych.protocol.processor_options import given_options

CLIENT_FPS = 2
SHARED_DEFAULTS = {
    "temporal_patch_size": 2,
    "merge_size": 2,
    "min_frames": 4,
    "max_frames": 768,
    "cap_pixels_per_frame": None,
}


class QwenImages(GridImages):
    """The Qwen families' images."""

    def _smart_resize(
        self, height: int, width: int, factor: int, min_pixels: int, max_pixels: int
    ) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        tall, wide = smart_resize(height, width, factor, min_pixels, max_pixels)
        return tall, wide


class Qwen25Images(QwenImages):
    """Qwen2.5-VL's images. Most of its tower's layers attend within windows."""

    def _tower_indices(self, tower: Any, grid: Any) -> dict[str, Any]:
        from transformers.vision_utils import get_vision_window_index

        sizes = self._merged_side, tower.window_size, tower.patch_size
        order, starts = get_vision_window_index(grid, *sizes)
        return super()._tower_indices(tower, grid) | {
            "window_index": order,
            "cu_window_seqlens": starts,
            "max_window_seqlen": int(starts.diff().max()),
        }


class QwenVideo(VideoEncoder):
    """What the Qwen families' videos share. The tower reads a group as it does an image."""

    @property
    def frames_per_group(self) -> int:
        return int(self.settings.temporal_patch_size)

    @property
    def string_markup(self) -> str:
        frame = self.config.vision_start_token_id, self.config.vision_end_token_id
        start, end = self.processor.tokenizer.convert_ids_to_tokens(frame)
        return f"{start}{self.processor.video_token}{end}"

    @property
    def _token_side(self) -> int:
        return int(self.settings.patch_size * self.settings.merge_size)

    def _pixel_options_in(self, options: pb.ProcessorOptions) -> dict[str, Any]:
        bounds = self._bounds_in(options)
        return {"size": bounds} if bounds else {}

    def _bounds_in(self, options: pb.ProcessorOptions) -> dict[str, int]:
        return dict(given_options(options.size))

    def _fit(
        self, width: int, height: int, least: int | Fraction, most: int | Fraction
    ) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        bounds: tuple[Any, Any] = least, most
        tall, wide = smart_resize(height, width, self._token_side, *bounds)
        return wide, tall

    def _group_rows(self, video: SampledVideo) -> int:
        wide, tall = video.resized
        return (wide // self._token_side) * (tall // self._token_side)

    def _grid(self, video: SampledVideo) -> pb.Grid:
        wide, tall = video.resized
        return pb.Grid(
            temporal_patches=self._count_groups(video),
            height_patches=tall // self.settings.patch_size,
            width_patches=wide // self.settings.patch_size,
        )

    def _prompt_inputs(self, video: SampledVideo) -> dict[str, Any]:
        grid = self._grid(video)
        axes = grid.temporal_patches, grid.height_patches, grid.width_patches
        return {"video_grid_thw": np.array([axes])}

    def _has_runs(self, layout: pb.ImageLayout, runs: int) -> bool:
        """Whether the grid's tokens lie in so many equal runs."""
        merge: int = self.config.vision_config.spatial_merge_size
        grid = layout.grid
        patches = grid.temporal_patches * grid.height_patches * grid.width_patches
        return (
            len(layout.spans) == runs
            and grid.height_patches % merge == grid.width_patches % merge == 0
            and all(runs * span.count * merge**2 == patches for span in layout.spans)
        )

    def preprocess(self, frames: Sequence[Frame], video: SampledVideo) -> Tile:
        """The size depends on how many frames the whole video has, so it is set here."""
        from transformers.image_processing_backends import TorchvisionBackend
        from transformers.image_utils import SizeDict

        hf = self._hf
        size = SizeDict(width=video.resized[0], height=video.resized[1])
        resized = TorchvisionBackend.resize(hf, channels_first(frames), size, hf.resample)
        inputs = self._run_hf(resized, do_resize=False, cap_pixels_per_frame=False)
        return {
            "pixel_values": inputs["pixel_values_videos"],
            "image_grid_thw": inputs["video_grid_thw"],
        }


class Qwen25Video(QwenVideo):
    """Qwen2.5-VL's videos: one run of placeholders, whose positions tell the time."""

    hf_name = "Qwen2VLVideoProcessor"
    defaults: ClassVar[dict[str, Any]] = SHARED_DEFAULTS | {
        "do_sample_frames": False,
        "size": {"shortest_edge": 128 * 28 * 28, "longest_edge": 768 * 28 * 28},
        "patch_size": 14,
        "max_video_tokens": 128000,
    }

    def _settings_from(self, stored: dict[str, Any]) -> dict[str, Any]:
        settings = super()._settings_from(stored)
        edges = {name: size for name, size in settings["size"].items() if name.endswith("_edge")}
        if not settings["do_sample_frames"]:
            # transformers would take every frame. It expects the sample of Qwen's own client.
            settings["do_sample_frames"] = True
            settings["fps"] = settings["fps"] or CLIENT_FPS
        return settings | {"size": self.defaults["size"] | edges | _as_edges(stored)}

    def economical_options(self) -> pb.ProcessorOptions:
        """Checkpoints allow a frame as many pixels as an image, but Qwen's client does not."""
        least, most = self.settings.size["shortest_edge"], self.defaults["size"]["longest_edge"]
        is_larger = self.settings.size["longest_edge"] > most >= least
        return pb.ProcessorOptions(max_pixels=most if is_larger else None)

    def _bounds_in(self, options: pb.ProcessorOptions) -> dict[str, int]:
        return super()._bounds_in(options) | _as_edges(dict(given_options(options)))

    def _count_frames(self, header: VideoHeader) -> int:
        settings, group = self.settings, self.frames_per_group
        if (settings.num_frames or 0) >= header.frames:
            return header.frames
        if settings.num_frames:
            return int(round(settings.num_frames / group) * group)
        if not settings.fps:
            return header.frames
        wanted = max(header.frames / header.fps * settings.fps, settings.min_frames)
        return int(min(wanted, settings.max_frames, header.frames) // group * group)

    def _indices(self, header: VideoHeader, count: int) -> NDArray[np.int64]:
        return np.arange(count) * header.frames // count

    def _decoded_indices(self, video: SampledVideo) -> tuple[int, ...]:
        """The HF processor rounds in float32, and may so take the frame before ours.

        The prompt depends only on how many there are.
        """
        count = len(video.indices)
        if count == video.frames:
            return video.indices
        indices = self._hf.sample_frames(metadata_of(video), num_frames=count)
        return tuple(indices[:count].tolist())

    def _resized_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        settings = self.settings
        least, most = settings.size["shortest_edge"], settings.size["longest_edge"]
        if settings.cap_pixels_per_frame:
            budget = int(settings.max_video_tokens * self._token_side**2 * 0.9)
            most = max(min(most, budget * self.frames_per_group // frames), int(least * 1.05))
        return self._fit(width, height, least, most)

    def _grid(self, video: SampledVideo) -> pb.Grid:
        # By rounding, the HF processor may list one more frame, past the end. It counts that
        # in the rate, though nothing is decoded for it.
        listed = math.ceil(video.frames / (video.frames / len(video.indices)))
        grid = super()._grid(video)
        sampled_fps = listed / video.frames * video.fps
        grid.seconds_per_temporal_patch = self.frames_per_group / sampled_fps
        return grid

    def _fits(self, layout: pb.ImageLayout) -> bool:
        seconds = layout.grid.seconds_per_temporal_patch * layout.grid.temporal_patches
        return self._has_runs(layout, 1) and 0 < seconds < LONGEST_SECONDS


class Qwen25Vl(GridFamily):
    """The Qwen2.5-VL family."""

    title = "Qwen2.5-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    encoder_classes: ClassVar[tuple[type[Encoder], ...]] = (Qwen25Images, Qwen25Video)
    encoder_modules = ("visual",)
    runs_on_sglang = True


def _as_edges(options: dict[str, Any]) -> dict[str, int]:
    edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    return {edge: options[name] for name, edge in edges.items() if name in options}
