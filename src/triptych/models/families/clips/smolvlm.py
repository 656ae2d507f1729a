"""SmolVLM2's videos: each frame is one tile, after a line with its time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.expansion import SampledVideo
from triptych.models.clips.video import Frame, VideoFamily, channels_first
from triptych.protocol.processor_options import sampling_options

if TYPE_CHECKING:
    from triptych.media.readers.headers import VideoHeader
    from triptych.models.family import Tile

SKIPPED_SECONDS = 1  # at each end of a long video


class SmolVlmVideo(VideoFamily):
    """SmolVLM2's videos, whose frames have the same placeholder as images."""

    stock_name = "SmolVLMVideoProcessor"
    defaults: ClassVar[dict[str, Any]] = {
        "do_sample_frames": False,
        "max_image_size": {"longest_edge": 364},
    }

    @property
    def chat_template(self) -> str:
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        return str(DEFAULT_CHAT_TEMPLATE)

    @property
    def token_id(self) -> int:
        return self._family.image_token_id

    def _settings_from(self, stored: dict[str, Any]) -> dict[str, Any]:
        settings = super()._settings_from(stored)
        if sampling := stored.get("video_sampling"):
            settings |= {"fps": sampling["fps"], "num_frames": sampling["max_frames"]}
        if settings["fps"] or settings["num_frames"]:
            settings["do_sample_frames"] = True
        return settings

    def _sampling_in(self, options: pb.ProcessorOptions) -> dict[str, Any]:
        """The two go together here: `fps` is the rate, and `num_frames` the most frames."""
        given = sampling_options(options)
        return {"do_sample_frames": True} | given if given else {}

    def _pixel_options_in(self, options: pb.ProcessorOptions) -> dict[str, Any]:
        longest_edge = options.size.longest_edge
        return {"size": {"longest_edge": longest_edge}} if longest_edge else {}

    def _rate_and_most_frames(self, header: VideoHeader) -> tuple[float, int]:
        return self.settings.fps or header.fps, self.settings.num_frames or header.frames

    def _count_frames(self, header: VideoHeader) -> int:
        fps, most_frames = self._rate_and_most_frames(header)
        return max(1, round(min(fps * header.seconds, most_frames, header.frames)))

    def _indices(self, header: VideoHeader, count: int) -> NDArray[np.int64]:
        fps, most_frames = self._rate_and_most_frames(header)
        first, last = 0, header.frames - 1
        if header.seconds - 2 * SKIPPED_SECONDS > most_frames * fps:
            skipped = SKIPPED_SECONDS * header.fps
            inner_first, inner_last = int(skipped), min(int(header.frames - skipped), last)
            if inner_first < inner_last:
                first, last = inner_first, inner_last
        return np.unique(np.linspace(first, last, count, dtype=np.int64))

    def _resized_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        side = self.settings.max_image_size["longest_edge"]
        tile_side = self._family.processor.image_processor.max_image_size["longest_edge"]
        if side != tile_side:
            raise InvalidRequest(
                f"this model's videos are not served: its video processor's max_image_size is "
                f"{side}, but its tiles have {tile_side} pixels a side"
            )
        return side, side

    def _group_rows(self, video: SampledVideo) -> int:
        return int(self._family.processor.image_seq_len)

    def largest_frame_pixels(self, video: SampledVideo) -> int:
        """The processor scales a frame to `size`, and only then to a tile."""
        from transformers.models.smolvlm.video_processing_smolvlm import MAX_IMAGE_SIZE

        size = self._pixel_options.get("size") or self._stock.size
        side: int = min(size.get("longest_edge") or 0, MAX_IMAGE_SIZE)
        return max(super().largest_frame_pixels(video), side**2)

    def preprocess(self, frames: Sequence[Frame], video: SampledVideo) -> Tile:
        inputs = self._run_stock(channels_first(frames))
        return {
            name: inputs[name][0, 0] for name in self._stock.model_input_names if name in inputs
        }
