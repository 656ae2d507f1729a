"""Gemma 4's videos, whose frames are small images after their times, and its sounds."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.media.expansion import Expansion, SampledVideo
from triptych.models.clips.audio import AudioFamily
from triptych.models.clips.video import Frame, VideoFamily, channels_first

if TYPE_CHECKING:
    from torch import Tensor

    from triptych.media.readers.headers import VideoHeader
    from triptych.models.family import Tile

# The largest of the budgets that the processors accept, for an image or a frame.
MOST_IMAGE_TOKENS = 1120


class Gemma4Video(VideoFamily):
    """Gemma 4's videos. The tower reads each frame as it does an image."""

    stock_name = "Gemma4VideoProcessor"
    defaults: ClassVar[dict[str, Any]] = {
        "do_sample_frames": True,
        "num_frames": 32,
        "patch_size": 16,
        "max_soft_tokens": 70,
        "pooling_kernel_size": 3,
    }

    def _pixel_options_in(self, options: pb.ProcessorOptions) -> dict[str, Any]:
        return {"max_soft_tokens": options.max_soft_tokens} if options.max_soft_tokens else {}

    def _count_frames(self, header: VideoHeader) -> int:
        """A video with fewer frames than are wanted gives them all, where transformers fails."""
        settings = self.settings
        wanted = settings.num_frames or header.frames / header.fps * settings.fps
        return max(1, int(min(wanted, header.frames)))

    def _indices(self, header: VideoHeader, count: int) -> NDArray[np.int64]:
        return np.arange(count) * header.frames // count

    def _resized_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import (
            get_aspect_ratio_preserving_size,
        )

        settings = self.settings
        pooling = settings.pooling_kernel_size
        most_patches = settings.max_soft_tokens * pooling**2
        tall, wide = get_aspect_ratio_preserving_size(
            height, width, settings.patch_size, most_patches, pooling
        )
        return wide, tall

    def _group_rows(self, video: SampledVideo) -> int:
        token_side: int = self.settings.patch_size * self.settings.pooling_kernel_size
        return video.resized[0] * video.resized[1] // token_side**2

    def _prompt_inputs(self, video: SampledVideo) -> dict[str, Any]:
        return {"num_soft_tokens_per_video": [self._group_rows(video)]}

    def fits(self, layout: pb.ImageLayout) -> bool:
        is_within_budget = all(span.count <= MOST_IMAGE_TOKENS for span in layout.spans)
        return super().fits(layout) and is_within_budget

    def preprocess(self, frames: Sequence[Frame], video: SampledVideo) -> Tile:
        inputs = self._run_stock(channels_first(frames))
        return flat_patches(inputs["pixel_values_videos"], inputs["video_position_ids"])


class Gemma4Audio(AudioFamily):
    """The sounds of the Gemma 4 sizes that have an audio tower."""

    @property
    def most_samples(self) -> int:
        extractor = self._family.processor.feature_extractor
        return int(inspect.signature(extractor).parameters["max_length"].default)

    def count_rows(self, samples: int) -> int:
        counts = self._family.processor._compute_audio_num_tokens
        return int(counts(range(samples), self.sampling_rate))  # it reads only the length

    def expand(self, rows: int) -> Expansion:
        processor = self._family.processor
        text = processor.boa_token + processor.audio_token * rows + processor.eoa_token
        return self._expansion_of(text)

    def embed(self, model: Any, inputs: Tile) -> Tensor:
        output = model.model.get_audio_features(**inputs, return_dict=True)
        rows: Tensor = output.pooler_output[output.attention_mask]
        return rows


def flat_patches(patches: Tensor, positions: Tensor) -> Tile:
    """Lay pictures' patches end to end, so that those with any budgets can share a batch."""
    return {
        "patches": patches.flatten(0, 1),
        "positions": positions.flatten(0, 1),
        "lengths": positions.new_full((len(positions),), positions.shape[1]),
    }
