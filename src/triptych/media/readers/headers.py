"""The headers of clips, apart from their readers, so that a service can hold one without FFmpeg."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class VideoHeader:
    """What can be known of a video without decoding it."""

    size: tuple[int, int]  # upright, as width and height
    frames: int
    fps: float  # the mean, if the rate varies
    seconds: float
    # When each frame appears, in seconds. It is `index / fps` only at a constant rate.
    times: tuple[float, ...] = field(repr=False)


@dataclass(frozen=True)
class AudioHeader:
    """What can be known of a sound without decoding it."""

    seconds: float  # a codec's padding may count, so use `count_samples` for the exact length
    rate: int
    channels: int
