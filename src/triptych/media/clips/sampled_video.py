"""The frames that a model reads of a video."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

from pydantic import TypeAdapter, ValidationError

from triptych.errors import InvalidRequest

# About three years, which is far inside what timestamps and positions can hold.
LONGEST_SECONDS = 10**8
# How far from `index / fps` frames may lie at a constant rate, as a phone's do.
STEADY_SECONDS = 0.25


@dataclass(frozen=True)
class SampledVideo:
    """All that a video's prompt is made from. An embedding file keeps it as JSON."""

    frames: int  # in the whole video
    fps: float
    seconds: float
    indices: tuple[int, ...]  # of the sampled frames
    resized: tuple[int, int]  # the width and height at which the tower reads them

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            video = TypeAdapter(cls).validate_json(text)
        except ValidationError:
            video = None
        if not video or not video._is_possible():
            raise InvalidRequest("its metadata does not describe a video")
        return video

    def _is_possible(self) -> bool:
        return (
            0 < len(self.indices) <= self.frames < 2**32
            and all(0 <= index < self.frames for index in self.indices)
            and 0 < self.seconds < LONGEST_SECONDS
            and self.frames / LONGEST_SECONDS < self.fps < LONGEST_SECONDS
            and all(0 < side < 2**31 for side in self.resized)
        )


class FrameClock:
    """The frame of a file that stands for each of a processor's indices.

    A processor tells the model that frame `index` appears at `index / fps`. Where the rate varies,
    as in a screen recording, the model is given the frame that is on show at that time.
    """

    def __init__(self, times: Sequence[float], fps: float) -> None:
        self._times = times
        self._fps = fps
        drifts = (time - times[0] - index / fps for index, time in enumerate(times))
        self._is_steady = all(abs(drift) <= STEADY_SECONDS for drift in drifts)

    def frame_for(self, index: int) -> int:
        if self._is_steady:
            return index
        return bisect_right(self._times, self._times[0] + index / self._fps) - 1
