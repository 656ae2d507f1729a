"""The Qwen families' videos: a patch spans two frames, and keeps the frame's shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.media.expansion import LONGEST_SECONDS, SampledVideo
from triptych.models.clips.video import Frame, VideoFamily, channels_first, metadata_of
from triptych.protocol.processor_options import given_options

if TYPE_CHECKING:
    from triptych.media.readers.headers import VideoHeader
    from triptych.models.family import Tile

CLIENT_FPS = 2
SHARED_DEFAULTS = {
    "temporal_patch_size": 2,
    "merge_size": 2,
    "min_frames": 4,
    "max_frames": 768,
    "cap_pixels_per_frame": None,
}


class QwenVideo(VideoFamily):
    """What the Qwen families' videos share. The tower reads a group as it does an image."""

    @property
    def frames_per_group(self) -> int:
        return int(self.settings.temporal_patch_size)

    @property
    def string_markup(self) -> str:
        processor = self._family.processor
        return self._family.image_markup.replace(processor.image_token, processor.video_token)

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
        merge: int = self._family.config.vision_config.spatial_merge_size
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

        stock = self._stock
        size = SizeDict(width=video.resized[0], height=video.resized[1])
        resized = TorchvisionBackend.resize(stock, channels_first(frames), size, stock.resample)
        inputs = self._run_stock(resized, do_resize=False, cap_pixels_per_frame=False)
        return {
            "pixel_values": inputs["pixel_values_videos"],
            "image_grid_thw": inputs["video_grid_thw"],
        }


class Qwen25Video(QwenVideo):
    """Qwen2.5-VL's videos: one run of placeholders, whose positions tell the time."""

    stock_name = "Qwen2VLVideoProcessor"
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
        """The stock processor rounds in float32, and may so take the frame before ours.

        The prompt depends only on how many there are.
        """
        count = len(video.indices)
        if count == video.frames:
            return video.indices
        indices = self._stock.sample_frames(metadata_of(video), num_frames=count)
        return tuple(indices[:count].tolist())

    def _resized_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        settings = self.settings
        least, most = settings.size["shortest_edge"], settings.size["longest_edge"]
        if settings.cap_pixels_per_frame:
            budget = int(settings.max_video_tokens * self._token_side**2 * 0.9)
            most = max(min(most, budget * self.frames_per_group // frames), int(least * 1.05))
        return self._fit(width, height, least, most)

    def _grid(self, video: SampledVideo) -> pb.Grid:
        # By rounding, the stock processor may list one more frame, past the end. It counts that
        # in the rate, though nothing is decoded for it.
        listed = math.ceil(video.frames / (video.frames / len(video.indices)))
        grid = super()._grid(video)
        sampled_fps = listed / video.frames * video.fps
        grid.seconds_per_temporal_patch = self.frames_per_group / sampled_fps
        return grid

    def fits(self, layout: pb.ImageLayout) -> bool:
        seconds = layout.grid.seconds_per_temporal_patch * layout.grid.temporal_patches
        return self._has_runs(layout, 1) and 0 < seconds < LONGEST_SECONDS


class Qwen3Video(QwenVideo):
    """Qwen3-VL's and Qwen3.5's videos: each group follows its time, which is written as text."""

    stock_name = "Qwen3VLVideoProcessor"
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

    def fits(self, layout: pb.ImageLayout) -> bool:
        grid = layout.grid
        return self._has_runs(layout, grid.temporal_patches) and not grid.seconds_per_temporal_patch


def _as_edges(options: dict[str, Any]) -> dict[str, int]:
    edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    return {edge: options[name] for name, edge in edges.items() if name in options}
