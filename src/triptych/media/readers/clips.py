"""The functions of `video` and `audio`, for a service to send to its `ReaderPool`.

Each imports its reader when it is called, so that only reader processes load FFmpeg.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.media.readers.headers import AudioHeader, VideoHeader


def read_video_header(data: bytes) -> VideoHeader:
    from triptych.media.readers import video

    return video.read_video_header(data)


def read_frames(data: bytes, indices: Sequence[int]) -> list[NDArray[np.uint8]]:
    from triptych.media.readers import video

    return video.read_frames(data, indices)


def read_audio_header(data: bytes) -> AudioHeader:
    from triptych.media.readers import audio

    return audio.read_audio_header(data)


def count_samples(data: bytes, rate: int) -> int:
    from triptych.media.readers import audio

    return audio.count_samples(data, rate)


def read_audio(data: bytes, rate: int) -> NDArray[np.float32]:
    from triptych.media.readers import audio

    return audio.read_audio(data, rate)
