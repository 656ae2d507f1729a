"""Converts to sRGB from a colour space that is named by numbers, and not by an ICC profile.

The numbers are those of ITU-T H.273, which video, AVIF, HEIC and PNG's cICP chunk all use.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Primaries = tuple[float, ...]  # the x and y of red, green and blue

D65 = (0.3127, 0.3290)
SRGB_PRIMARIES = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
# The others are those of television, which players show as they do sRGB.
WIDE_PRIMARIES = {
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    11: P3,
    12: P3,
}
LINEAR, SRGB, PQ, HLG = 8, 13, 16, 18  # transfer functions
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
WHITE_NITS, PEAK_NITS, PQ_NITS = 203, 1000, 10_000
OUTPUT_STEPS = 2**14


@dataclass(frozen=True)
class ColourSpace:
    """The primaries and the transfer function of some pixels."""

    primaries: Primaries = SRGB_PRIMARIES
    transfer: int = SRGB
    gamma: float = 0  # a PNG's, in place of the transfer function

    @classmethod
    def named(cls, primaries: int, transfer: int) -> Self | None:
        """None if it needs no conversion."""
        space = cls(
            WIDE_PRIMARIES.get(primaries, SRGB_PRIMARIES),
            transfer if transfer in (LINEAR, PQ, HLG) else SRGB,
        )
        return None if space == cls() else space

    def to_srgb(self, pixels: NDArray[np.unsignedinteger]) -> NDArray[np.uint8]:
        """For RGB of 8 or 16 bits. HDR is tone-mapped as browsers do on an ordinary screen."""
        light = _light_of_levels(self, np.iinfo(pixels.dtype).max)[pixels]
        if self.transfer == HLG:  # which is relative to the scene, until the display's gamma
            light *= (light @ BT2020_LUMA)[..., None] ** 0.2 * (PEAK_NITS / WHITE_NITS)
        if self.transfer in (PQ, HLG):
            brightest = np.maximum(np.maximum(light[..., :1], light[..., 1:2]), light[..., 2:])
            light *= (1 + brightest * (WHITE_NITS / PEAK_NITS) ** 2) / (1 + brightest)
        matrix = np.linalg.solve(_to_xyz(SRGB_PRIMARIES), _to_xyz(self.primaries))
        light = light @ (matrix.T * OUTPUT_STEPS).astype(np.float32)
        steps: NDArray[np.uint16] = light.round().clip(0, OUTPUT_STEPS).astype(np.uint16)
        return _srgb_levels()[steps]


def srgb_signal(light: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


@cache
def _srgb_levels() -> NDArray[np.uint8]:
    return (255 * srgb_signal(np.linspace(0, 1, OUTPUT_STEPS + 1))).round().astype(np.uint8)


def _light_of_levels(space: ColourSpace, top: int) -> Floats:
    """Linear light for each level, where 1 is the white of paper."""
    signal = np.linspace(0, 1, top + 1)
    if space.gamma:
        light = signal ** (1 / space.gamma)
    elif space.transfer == PQ:
        root = signal ** (1 / 78.84375)
        share = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593018)
        light = share * PQ_NITS / WHITE_NITS
    elif space.transfer == HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    elif space.transfer == SRGB:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    else:
        light = signal
    return light.astype(np.float32)


def _to_xyz(primaries: Primaries) -> NDArray[np.float64]:
    """Scaled so that its own white is D65, since the eye adapts to it."""
    x, y = np.array([*D65, *primaries]).reshape(4, 2).T
    xyz = np.array([x, y, 1 - x - y])
    return np.asarray(xyz[:, 1:] * np.linalg.solve(xyz[:, 1:], xyz[:, 0] / y[0]))
