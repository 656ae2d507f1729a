"""Finds a TIFF's pages. It needs only Pillow, so that a client numbers them as the server does."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin

from triptych.errors import InvalidRequest

MOST_TIFF_FRAMES = 1000
TIFF_PREVIEW_OR_MASK = 0b101  # bits of a frame's NewSubfileType
DNG_VERSION = 50706
MOST_STRETCH = 8  # a fax has 2 or 4, and beyond this the resolutions are junk


def page_frames(file: Image.Image) -> Iterator[int]:
    """The indices of a TIFF's frames that are pages. Others may be previews or masks of those."""
    if not isinstance(file, TiffImagePlugin.TiffImageFile):
        return
    file.seek(0)
    if _is_camera_raw(file):
        raise InvalidRequest("it is a camera's raw file; export the photograph as JPEG or TIFF")
    for frame, _ in enumerate(ImageSequence.Iterator(file)):
        if frame == MOST_TIFF_FRAMES:
            raise InvalidRequest(f"it is a TIFF of over {MOST_TIFF_FRAMES} pages; split it")
        if not file.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & TIFF_PREVIEW_OR_MASK:
            yield frame


def frame_of_page(file: Image.Image, page: int) -> int:
    return next(islice(page_frames(file), page - 1, None), 0)


def pixel_stretch(page: Image.Image) -> tuple[float, float]:
    """By how much to enlarge the upright width and height, so that the pixels become square."""
    tags, ratio = getattr(page, "tag_v2", {}), 1.0
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        ratio = float(tags[ExifTags.Base.XResolution]) / float(tags[ExifTags.Base.YResolution])
    if not 1 / MOST_STRETCH <= ratio <= MOST_STRETCH or abs(ratio - 1) < 0.05:
        return 1, 1
    stretch = max(1, 1 / ratio), max(1, ratio)
    return stretch[::-1] if tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else stretch


def _is_camera_raw(file: TiffImagePlugin.TiffImageFile) -> bool:
    """Such a file opens with a preview. Its image lies elsewhere, and has yet to be developed."""
    tags = file.tag_v2
    is_preview = tags.get(ExifTags.Base.NewSubfileType, 0) & TIFF_PREVIEW_OR_MASK
    assert file.fp
    file.fp.seek(8)
    is_canons = file.fp.read(3) == b"CR\x02"
    return is_canons or DNG_VERSION in tags or bool(is_preview and ExifTags.Base.SubIFDs in tags)
