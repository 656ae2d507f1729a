"""The functions of `video` and `audio`, for a service to send to its `ReaderPool`.

Each imports its reader when it is called, so that only reader processes load FFmpeg.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from triptych.media.data_urls import FRAME_LIST
from triptych.media.readers.headers import AudioHeader, VideoHeader


def read_video_header(data: bytes) -> VideoHeader:
    return _video_reader(data).read_video_header(data)  # type: ignore[no-any-return]


def read_frames(data: bytes, indices: Sequence[int]) -> list[NDArray[np.uint8]]:
    return _video_reader(data).read_frames(data, indices)  # type: ignore[no-any-return]


def read_audio_header(data: bytes) -> AudioHeader:
    from triptych.media.readers import audio

    return audio.read_audio_header(data)


def count_samples(data: bytes, rate: int) -> int:
    from triptych.media.readers import audio

    return audio.count_samples(data, rate)


def read_audio(data: bytes, rate: int, span: range | None = None) -> NDArray[np.float32]:
    from triptych.media.readers import audio

    return audio.read_audio(data, rate, span)


def _video_reader(data: bytes) -> ModuleType:
    name = "clips.frame_lists" if data.startswith(FRAME_LIST.encode()) else "readers.video"
    return import_module(f"triptych.media.{name}")
