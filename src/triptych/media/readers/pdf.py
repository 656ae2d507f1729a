"""Measures and renders a PDF's pages with PDFium. Call these functions through a `ReaderPool`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pypdfium2
from PIL.Image import Image
from pypdfium2 import raw as pdfium

from triptych.errors import InvalidRequest
from triptych.media.readers.pages import select_pages

POINTS_PER_INCH = 72
# Viewers allow some text before the header, such as a byte-order mark or a server's stray output.
HEADER = re.compile(rb"[\s -~\xef\xbb\xbf]{0,1024}?%PDF-")
START_OF_CONTENT = re.compile(rb"\d\s+obj\b|\bxref\b")

PageSize = tuple[float, float]  # the width and height, in points


def is_pdf(data: bytes) -> bool:
    return bool(HEADER.match(data))


def count_pages(data: bytes) -> int:
    with _opened(data) as document:
        return len(document)


def measure_pages(data: bytes, choice: str, most: int) -> list[tuple[int, PageSize]]:
    """The number and size of each chosen page."""
    with _opened(data) as document:
        numbers = select_pages(choice, len(document), most)
        return [(number, document.get_page_size(number - 1)) for number in numbers]


def render_page(data: bytes, number: int, dpi: int) -> Image:
    """The page as a viewer shows it, with its annotations and what was typed into its forms."""
    with _opened(data) as document:
        picture: Image = document[number - 1].render(scale=dpi / POINTS_PER_INCH).to_pil()
        return picture


@contextmanager
def _opened(data: bytes) -> Iterator[pypdfium2.PdfDocument]:
    if _is_truncated(data):
        raise InvalidRequest("the PDF is truncated: its end is missing")
    try:
        with pypdfium2.PdfDocument(data) as document:
            if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
                # Its pages hold only a note that asks for Adobe's viewer.
                raise InvalidRequest("the PDF is a dynamic XFA form; print it to an ordinary PDF")
            document.init_forms()
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise InvalidRequest("the PDF is encrypted; remove its password first") from None
        raise InvalidRequest(f"the PDF is damaged, or has no pages: {error}") from None


def _is_truncated(data: bytes) -> bool:
    """PDFium would mend such a file, and silently leave out what it has lost.

    Each saved revision ends with `startxref`, so no content may follow the last one.
    """
    end = data.rfind(b"startxref")
    return end < 0 or bool(START_OF_CONTENT.search(data, end))
