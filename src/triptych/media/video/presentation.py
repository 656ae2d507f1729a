"""How a player stretches, turns and converts a video's stored frames."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from av import VideoFrame, VideoStream
from numpy.typing import NDArray

from triptych.media.colour_spaces import ColourSpace

MOST_STRETCH = 4  # beyond this, a pixel's aspect ratio is junk


@dataclass(frozen=True)
class Orientation:
    """The steps that make a stored picture upright, in their order."""

    transpose: bool = False
    flip_left_right: bool = False
    flip_top_bottom: bool = False

    @classmethod
    def nearest_to(cls, matrix: NDArray[np.int32]) -> Self:
        """For a display matrix, which shows the stored pixel (x, y) at `(x, y) @ matrix`."""
        (a, b), (c, d) = matrix.tolist()
        if abs(b) > abs(a):
            return cls(transpose=True, flip_left_right=c < 0, flip_top_bottom=b < 0)
        return cls(flip_left_right=a < 0, flip_top_bottom=d < 0)

    def upright_size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.transpose else (width, height)

    def upright(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        if self.flip_left_right:
            pixels = pixels[:, ::-1]
        if self.flip_top_bottom:
            pixels = pixels[::-1]
        return np.ascontiguousarray(pixels)


@dataclass(frozen=True)
class Presentation:
    """What a player does to a track's frames before it shows them."""

    size: tuple[int, int]  # in square pixels, before it is turned
    orientation: Orientation
    colour_space: ColourSpace | None

    @classmethod
    def of(cls, stream: VideoStream, first: VideoFrame) -> Self:
        """Much of this is told only inside the codec's own data."""
        aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        if not 1 / MOST_STRETCH <= aspect <= MOST_STRETCH:
            aspect = 1
        size = round(first.width * max(aspect, 1)), round(first.height / min(aspect, 1))
        orientation = Orientation()
        if matrix := first.side_data.get("DISPLAYMATRIX"):
            orientation = Orientation.nearest_to(
                np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
            )
        return cls(size, orientation, ColourSpace.named(first.color_primaries, first.color_trc))

    def show(self, frame: VideoFrame) -> NDArray[np.uint8]:
        width, height = self.size
        depth = "rgb48le" if self.colour_space else "rgb24"
        pixels: NDArray[Any] = frame.to_ndarray(format=depth, width=width, height=height)
        return self.orientation.upright(
            self.colour_space.to_srgb(pixels) if self.colour_space else pixels
        )
