"""How a family samples a video's frames, writes its prompt, and preprocesses it.

transformers' video processors need torch, which the gateway lacks. So a family works out the frames
and their size from the processor's settings, and tests compare that with the HF processor. The
prompt's text and the pixels do come from transformers.
"""

from __future__ import annotations

import copy
import json
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.headers import VideoHeader
from triptych.models.digests import digest_text
from triptych.models.encoders.encoder import Encoder, Tile
from triptych.models.encoders.pixels import AS_BYTES, Normalisation
from triptych.models.encoders.placeholders import Placeholders, SampledVideo
from triptych.protocol.processor_options import SAMPLING_OPTIONS, sampling_options

Frame = NDArray[np.uint8]  # [height, width, RGB]


class VideoEncoder(Encoder):
    """A family's videos.

    A video is encoded in groups of frames. No tower here lets one group see another, so each is
    encoded and cached by itself, as an image's separate tiles are.
    """

    modality = pb.MODALITY_VIDEO
    option_names = SAMPLING_OPTIONS
    hf_name: ClassVar[str]  # of transformers' video processor
    # That class's own values for the settings that are read here.
    defaults: ClassVar[dict[str, Any]]

    def __init__(self, title: str, folder: Path, config: Any, processor: Any) -> None:
        super().__init__(title, folder, config, processor)
        self._stored = _read_settings(folder)
        self.settings = SimpleNamespace(**self._settings_from(self._stored))
        # A request's options that change the pixels, as the HF processor takes them.
        self._pixel_options: dict[str, Any] = {}

    def own_options(self, options: pb.ProcessorOptions) -> pb.ProcessorOptions:
        """Those of a request's options that the HF video processor heeds."""
        own = pb.ProcessorOptions(**sampling_options(options), **self._pixel_options_in(options))
        self._sampling_in(own)  # which checks them
        return own

    def with_options(self, options: pb.ProcessorOptions) -> Self:
        """A copy that samples and resizes as these options say."""
        other = copy.copy(self)
        other._pixel_options = self._pixel_options_in(options)
        if size := other._pixel_options.get("size"):
            other._pixel_options["size"] = getattr(self.settings, "size", {}) | size
        changes = self._sampling_in(options) | other._pixel_options
        other.settings = SimpleNamespace(**vars(self.settings) | changes)
        return other

    @property
    def pixels_digest(self) -> str:
        """A hash of the settings that a frame's pixels depend on. The model's lacks some."""
        return digest_text(json.dumps([self._stored, self._pixel_options], sort_keys=True))

    @property
    def frames_per_group(self) -> int:
        return 1

    @property
    def token_id(self) -> int:
        return int(self.config.video_token_id)

    @property
    def markups(self) -> tuple[str, ...]:
        return (self.processor.video_token,)

    def _settings_from(self, stored: dict[str, Any]) -> dict[str, Any]:
        unset = {"fps": None, "num_frames": None}
        return unset | self.defaults | stored

    def _sampling_in(self, options: pb.ProcessorOptions) -> dict[str, Any]:
        """Either of `fps` and `num_frames` takes the place of both of the checkpoint's."""
        given = sampling_options(options)
        if len(given) > 1:
            raise InvalidRequest(f"{self.title} takes fps or num_frames, but not both")
        return {"do_sample_frames": True, "fps": None, "num_frames": None} | given if given else {}

    @abstractmethod
    def _pixel_options_in(self, options: pb.ProcessorOptions) -> dict[str, Any]: ...

    # Sampling

    def count_frames(self, header: VideoHeader) -> int:
        """How many frames `sample` takes at most. Call it first, to check the limits."""
        self._check_settings()
        count = self._count_frames(header) if self.settings.do_sample_frames else header.frames
        return min(max(count, self.frames_per_group), header.frames)

    def economical_options(self) -> pb.ProcessorOptions:
        """What to give up first, before any frames, if a video is too large."""
        return pb.ProcessorOptions()

    def sample(self, header: VideoHeader) -> SampledVideo:
        """Choose the frames that the HF processor would, and their size."""
        count = self.count_frames(header)
        is_sampled = self.settings.do_sample_frames
        indices = tuple(map(int, self._indices(header, count) if is_sampled else range(count)))
        width, height = header.size
        try:
            resized = self._resized_size(width, height, len(indices))
        except (ValueError, ZeroDivisionError) as error:
            raise InvalidRequest(
                f"{self.title} cannot read {width} x {height} pixels: {error}"
            ) from None
        return SampledVideo(header.frames, header.fps, header.seconds, indices, resized)

    def _check_settings(self) -> None:
        if not self._stored:
            raise InvalidRequest("this model's files have no readable settings for video")
        named = self._stored.get("video_processor_type", self.hf_name)
        if named != self.hf_name or not self._stored.get("do_resize", True):
            raise InvalidRequest(
                f"this model's videos are not served: they need a {self.hf_name} with do_resize"
            )

    @abstractmethod
    def _count_frames(self, header: VideoHeader) -> int: ...

    @abstractmethod
    def _indices(self, header: VideoHeader, count: int) -> NDArray[np.int64]: ...

    @abstractmethod
    def _resized_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        """The width and height at which the tower reads each of so many frames."""

    # Prompts

    def count_rows(self, video: SampledVideo) -> int:
        return self._count_groups(video) * self._group_rows(video)

    def expand(self, video: SampledVideo) -> Placeholders:
        """Have the model's own processor write the video's text, with its timestamps."""
        processor = copy.copy(self.processor)
        processor.video_processor = self.settings
        inputs = {"video_metadata": [metadata_of(video)], **self._prompt_inputs(video)}
        text = processor.replace_video_token(inputs, 0)
        tiles = self._count_groups(video)
        return self._from_text(text, tiles=tiles, grid=self._grid(video), video=video)

    def _count_groups(self, video: SampledVideo) -> int:
        return -(-len(video.indices) // self.frames_per_group)

    @abstractmethod
    def _group_rows(self, video: SampledVideo) -> int: ...

    def _prompt_inputs(self, video: SampledVideo) -> dict[str, Any]:
        """What `replace_video_token` reads of the video processor's output, but the metadata."""
        return {}

    def _grid(self, video: SampledVideo) -> pb.Grid:
        return pb.Grid()

    # The encoder

    def groups(self, video: SampledVideo) -> list[tuple[int, ...]]:
        """The indices of each group's frames."""
        indices, size = self._decoded_indices(video), self.frames_per_group
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _decoded_indices(self, video: SampledVideo) -> tuple[int, ...]:
        return video.indices

    @abstractmethod
    def preprocess(self, frames: Sequence[Frame], video: SampledVideo) -> Tile:
        """Turn one group into what the tower takes for an image, or for a separate tile."""

    def largest_frame_pixels(self, video: SampledVideo) -> int:
        """The pixels of the largest image that the processor makes of a frame."""
        return video.resized[0] * video.resized[1]

    @property
    def _hf(self) -> Any:
        return _load_hf(self.hf_name, self._folder)

    def _run_hf(self, frames: Any, **options: Any) -> Any:
        options = self._pixel_options | AS_BYTES | options
        return self._hf([frames], do_sample_frames=False, return_tensors="pt", **options)

    @property
    def normalisation(self) -> Normalisation:
        return Normalisation.of(self._hf)


def metadata_of(video: SampledVideo) -> Any:
    from transformers.video_utils import VideoMetadata

    return VideoMetadata(
        video.frames, video.fps, duration=video.seconds, frames_indices=list(video.indices)
    )


def channels_first(frames: Sequence[Frame]) -> Any:
    """A `[frames, RGB, height, width]` tensor."""
    from transformers import BatchFeature

    stacked = BatchFeature({"frames": np.stack(frames)}, tensor_type="pt")["frames"]
    return stacked.permute(0, 3, 1, 2).contiguous()


def _read_settings(folder: Path) -> dict[str, Any]:
    from transformers.video_processing_utils import VideoProcessorMixin

    try:
        stored, _ = VideoProcessorMixin.get_video_processor_dict(folder)
    except OSError:  # which must not keep the checkpoint from serving images
        return {}
    return {name: value for name, value in stored.items() if value is not None}


@cache
def _load_hf(name: str, folder: Path) -> Any:
    import transformers

    return getattr(transformers, name).from_dict(_read_settings(folder))
