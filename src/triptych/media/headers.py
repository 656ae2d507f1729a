"""The headers of video and audio, apart from their readers, so that services need no FFmpeg."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class VideoHeader:
    """What can be known of a video from its packets and its first frame."""

    size: tuple[int, int]  # as it is shown: the upright width and height, in square pixels
    frames: int
    fps: float  # the mean, if the rate varies
    seconds: float
    # When each frame appears, in seconds. It is `index / fps` only at a constant rate.
    times: tuple[float, ...] = field(repr=False)
    # For cache keys: set if its frames are not just those that the first video track stores.
    corrections: str = ""
    is_sampled: bool = False  # its sender has chosen the frames already
    has_audio: bool = False


@dataclass(frozen=True)
class AudioHeader:
    """What can be known of audio without decoding it."""

    seconds: float  # a codec's padding may count, so use `count_samples` for the exact length
    rate: int
    channels: int
    track: int = 0  # among the file's audio tracks


# How far from `index / fps` frames may lie at a constant rate, as a phone's do.
STEADY_SECONDS = 0.25
# A mean rate below the first is too coarse to sample from, so the second takes its place.
LEAST_FPS, SCREEN_FPS = 15, 30.0


class FrameClock:
    """The frame of a file that stands for each of a processor's indices.

    A processor tells the model that frame `index` appears at `index / fps`. Where the rate varies,
    as in a screen recording, it is given the `header` of a video that films the player's screen.
    """

    def __init__(self, header: VideoHeader) -> None:
        drifts = (time - index / header.fps for index, time in enumerate(header.times))
        self._is_steady = all(abs(drift) <= STEADY_SECONDS for drift in drifts)
        if not self._is_steady and header.fps < LEAST_FPS:
            header = replace(header, fps=SCREEN_FPS, frames=math.ceil(header.seconds * SCREEN_FPS))
        self.header = header

    def frame_for(self, index: int) -> int:
        if self._is_steady:
            return index
        return bisect_right(self.header.times, index / self.header.fps) - 1
