"""The headers of clips, apart from their readers, so that a service can hold one without FFmpeg."""

from dataclasses import dataclass, field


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
    """What can be known of a sound without decoding it."""

    seconds: float  # a codec's padding may count, so use `count_samples` for the exact length
    rate: int
    channels: int
    track: int = 0  # among the file's audio tracks
