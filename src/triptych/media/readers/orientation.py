"""How a player turns and mirrors a video's stored pictures."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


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
