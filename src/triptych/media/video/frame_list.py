"""Reads vLLM's `data:video/jpeg;base64,` URL, which holds chosen frames with commas between."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.errors import InvalidRequest
from triptych.media.data_urls import decode_data_url
from triptych.media.headers import VideoHeader
from triptych.media.image.decoding import load_image, read_page_headers
from triptych.settings import Limits

FPS = 1.0  # as in vLLM


class FrameList:
    """What a `VideoFile` is for a video's file. The URL's own text stands for that."""

    def __init__(self, data: bytes) -> None:
        self._encoded = data.rstrip(b", \r\n").split(b",")[1:] or [b""]
        _, [(_, first)] = read_page_headers(_file(self._encoded[0]), Limits(), "1")
        self._size = first.size

    def header(self) -> VideoHeader:
        count = len(self._encoded)
        times = tuple(index / FPS for index in range(count))
        return VideoHeader(self._size, count, FPS, count / FPS, times, is_sampled=True)

    def frames(self, indices: Sequence[int]) -> list[NDArray[np.uint8]]:
        return list(map(self._frame, indices))

    def _frame(self, index: int) -> NDArray[np.uint8]:
        try:
            return np.asarray(load_image(_file(self._encoded[index]), Limits()).resize(self._size))
        except InvalidRequest as error:
            raise InvalidRequest(f"frame {index + 1}: {error}") from None


def _file(frame: bytes) -> bytes:
    return b"".join(decode_data_url("data:;base64," + frame.decode("ascii", "replace")))
