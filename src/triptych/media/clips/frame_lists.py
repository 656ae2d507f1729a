"""Reads vLLM's `data:video/jpeg;base64,` URL, which holds chosen frames with commas between.

The URL's own text is the video's file. Call these functions through a `ReaderPool`.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.errors import InvalidRequest
from triptych.media.data_urls import decode_data_url
from triptych.media.pictures import load_picture, read_page_headers
from triptych.media.readers.headers import VideoHeader
from triptych.settings import Limits

FPS = 1.0  # as in vLLM


def read_video_header(data: bytes) -> VideoHeader:
    frames = _encoded_frames(data)
    _, [(_, first)] = read_page_headers(_file(frames[0]), Limits(), "1")
    times = tuple(index / FPS for index in range(len(frames)))
    return VideoHeader(first.size, len(frames), FPS, len(frames) / FPS, times, is_sampled=True)


def read_frames(data: bytes, indices: Sequence[int]) -> list[NDArray[np.uint8]]:
    frames, size = _encoded_frames(data), read_video_header(data).size

    def read(index: int) -> NDArray[np.uint8]:
        try:
            return np.asarray(load_picture(_file(frames[index]), Limits()).resize(size))
        except InvalidRequest as error:
            raise InvalidRequest(f"frame {index + 1}: {error}") from None

    return list(map(read, indices))


def _encoded_frames(data: bytes) -> list[bytes]:
    return data.rstrip(b", \r\n").split(b",")[1:] or [b""]


def _file(frame: bytes) -> bytes:
    return b"".join(decode_data_url("data:;base64," + frame.decode("ascii", "replace")))
