"""Finds a TIFF's pages. It needs only Pillow, so that a client numbers them as the server does."""

from collections.abc import Iterator
from itertools import islice

from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin

from triptych.errors import InvalidRequest

MOST_TIFF_FRAMES = 1000
TIFF_PREVIEW_OR_MASK = 0b101  # bits of a frame's NewSubfileType


def page_frames(file: Image.Image) -> Iterator[int]:
    """The indices of a TIFF's frames that are pages. Others may be previews or masks of those."""
    if not isinstance(file, TiffImagePlugin.TiffImageFile):
        return
    for frame, _ in enumerate(ImageSequence.Iterator(file)):
        if frame == MOST_TIFF_FRAMES:
            raise InvalidRequest(f"it is a TIFF of over {MOST_TIFF_FRAMES} pages; split it")
        if not file.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & TIFF_PREVIEW_OR_MASK:
            yield frame


def frame_of_page(file: Image.Image, page: int) -> int:
    return next(islice(page_frames(file), page - 1, None), 0)
