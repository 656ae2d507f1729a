"""Opens a file as its pages. A PDF or a TIFF may have many, and any other picture has one."""

import math
from dataclasses import dataclass

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.pictures import PictureHeader, read_page_headers
from triptych.media.readers.pdf import POINTS_PER_INCH, PageSize
from triptych.settings import Limits

RENDERING_BYTES_PER_PIXEL = 12  # the pixels as they arrive from the reader, and the picture
LEGIBLE_PIXELS = 2048 * 2048  # under a lower limit, halving could leave a page unreadable


@dataclass(frozen=True)
class PageHeader:
    """One chosen page of a file, before it is decoded."""

    page: pb.Page | None  # None if the file is just one picture
    picture: PictureHeader


def picture_pages(data: bytes, choice: str, limits: Limits) -> list[PageHeader]:
    count, headers = read_page_headers(data, limits, choice)
    return [
        PageHeader(pb.Page(number=number) if count > 1 else None, header)
        for number, header in headers
    ]


def pdf_page(number: int, points: PageSize, dpi: int, limits: Limits) -> PageHeader:
    """A page that is too large is halved, which is exact for a scan at a point to the pixel."""
    width, height = _pixels(points, dpi)
    while dpi > 1 and width * height > limits.max_image_pixels >= LEGIBLE_PIXELS:
        width, height = _pixels(points, dpi := dpi // 2)
    if not 0 < width * height <= limits.max_image_pixels:
        raise InvalidRequest(
            f"page {number} would have {width} x {height} pixels at {dpi} dpi (--pdf-dpi), and "
            f"the limit is {limits.max_image_pixels} (--max-image-pixels)"
        )
    header = PictureHeader((width, height), RENDERING_BYTES_PER_PIXEL * width * height)
    return PageHeader(pb.Page(number=number, dpi=dpi), header)


def _pixels(points: PageSize, dpi: int) -> tuple[int, int]:
    scale = dpi / POINTS_PER_INCH
    return math.ceil(points[0] * scale), math.ceil(points[1] * scale)
