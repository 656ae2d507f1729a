"""PDFs, as a viewer shows them. Only reader processes import the modules in this folder."""

import re
from typing import NamedTuple

from PIL.Image import Image

POINTS_PER_INCH = 72
# Viewers allow any bytes before the header. An image or an archive may hold it too.
HEADER = re.compile(
    rb"(?!\xff\xd8\xff|\x89PNG|GIF8|RIFF|II[*+]\0|MM\0[*+]|....ftyp|PK\x03).{0,1024}?%PDF-",
    re.DOTALL,
)

PageSize = tuple[float, float]  # the width and height, in points


class RenderedPage(NamedTuple):
    """A page's pixels."""

    image: Image
    is_mended: bool  # whether they may differ from those that PDFium alone once gave


def is_pdf(data: bytes) -> bool:
    return bool(HEADER.match(data))
