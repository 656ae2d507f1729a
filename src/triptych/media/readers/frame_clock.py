"""Chooses frames by their time, where a video's frame rate varies."""

from bisect import bisect_right
from collections.abc import Sequence

# How far from `index / fps` frames may lie at a constant rate, as a phone's do.
STEADY_SECONDS = 0.25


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
