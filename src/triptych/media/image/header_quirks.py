"""What a viewer takes from an image file's header, and Pillow does not."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from triptych.media.colour_spaces import SRGB_PRIMARIES, ColourSpace
from triptych.media.image.tiff import pixel_stretch

Box = tuple[int, int, int, int]

CICP_CHUNK = re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL)
NCLX_BOX = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)
GREY_SCALES = {"L;2": 85, "L;4": 17}  # from a PNG's own levels to the 8 bits that it is read in


@dataclass(frozen=True)
class HeaderQuirks:
    """The corrections that one frame needs. Most need none, and are then false."""

    colour_space: ColourSpace | None = None
    stretch: tuple[float, float] = (1, 1)  # of the width and height, where pixels are not square
    levels: tuple[int, int] | None = None  # of black and white in a deep grey TIFF
    transparency: int | tuple[int, ...] | None = None  # a PNG's, in the levels that it is read in
    drawn_box: Box | None = None  # of a GIF's first frame, if that leaves a margin

    def __bool__(self) -> bool:
        return self != HeaderQuirks()

    @classmethod
    def of(cls, image: Image.Image, data: bytes) -> Self:
        """Call it before the image is loaded."""
        tile = next(iter(getattr(image, "tile", [])), None)
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            return cls(stretch=pixel_stretch(image), levels=_tiff_levels(image))
        if image.format == "PNG" and tile:
            space = _png_space(image, CICP_CHUNK.search(data, 0, tile.offset))
            return cls(space, transparency=_png_transparency(image, tile.args))
        if image.format == "GIF" and tile and tile.extents != (0, 0, *image.size):
            return cls(drawn_box=tile.extents)
        if image.info.get("icc_profile"):
            return cls()
        if nclx := image.info.get("nclx_profile"):
            return cls(ColourSpace.named(nclx["color_primaries"], nclx["transfer_characteristics"]))
        if image.format == "AVIF" and (box := NCLX_BOX.search(data)):
            return cls(ColourSpace.named(ord(box[1]), ord(box[2])))
        return cls()

    def stretched(self, size: tuple[int, int]) -> tuple[int, int]:
        return round(size[0] * self.stretch[0]), round(size[1] * self.stretch[1])


def _png_space(image: Image.Image, cicp: re.Match[bytes] | None) -> ColourSpace | None:
    if cicp:
        return ColourSpace.named(ord(cicp[1]), ord(cicp[2]))
    primaries, gamma = image.info.get("chromaticity", ())[2:], image.info.get("gamma")
    if len(primaries) != 6 or not gamma or image.info.keys() & {"srgb", "icc_profile"}:
        return None
    corners = np.column_stack([np.reshape(primaries, (3, 2)), np.ones(3)])
    is_gamut = abs(np.linalg.det(corners)) > 0.01
    is_srgb = np.allclose(primaries, SRGB_PRIMARIES, atol=0.01)
    return ColourSpace(primaries, gamma=gamma) if is_gamut and not is_srgb else None


def _png_transparency(image: Image.Image, raw_mode: object) -> int | tuple[int, ...] | None:
    match image.info.get("transparency"):
        case int(level) if level and raw_mode in GREY_SCALES:
            return level * GREY_SCALES[str(raw_mode)]
        case tuple(colour) if raw_mode == "RGB;16B" and any(each % 257 for each in colour):
            return tuple(each >> 8 for each in colour)
    return None


def _tiff_levels(image: TiffImagePlugin.TiffImageFile) -> tuple[int, int] | None:
    if not image.mode.startswith("I;16"):
        return None
    top = 2 ** image.tag_v2[ExifTags.Base.BitsPerSample][0] - 1
    if image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0:  # which is white
        return top, 0
    return None if top == 65535 else (0, top)
