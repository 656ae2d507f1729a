"""Measures and renders a PDF's pages with PDFium. Call these functions through a `ReaderPool`.

PDFium reports nothing of what it leaves out. So qpdf looks at each page first, to refuse one that
is damaged, and to rewrite what PDFium would not draw as other viewers do. It is imported late, so
that only readers load it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pypdfium2
from PIL.Image import Image
from pypdfium2 import raw as pdfium

from triptych.errors import InvalidRequest
from triptych.media.readers.pages import select_pages

POINTS_PER_INCH = 72
# Viewers allow any bytes before the header. An image or an archive may hold it too.
HEADER = re.compile(
    rb"(?!\xff\xd8\xff|\x89PNG|GIF8|RIFF|II[*+]\0|MM\0[*+]|....ftyp|PK\x03).{0,1024}?%PDF-",
    re.DOTALL,
)
START_OF_CONTENT = re.compile(rb"\d\s+obj\b|\bxref\b")

PageSize = tuple[float, float]  # the width and height, in points


class RenderedPage(NamedTuple):
    """A page's pixels."""

    image: Image
    is_mended: bool  # whether they may differ from those that PDFium alone once gave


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


def render_page(data: bytes, number: int, dpi: int, is_checked: bool = True) -> RenderedPage:
    """The page as a viewer shows it, with its annotations and what was typed into its forms."""
    from triptych.media.readers.pdf import damage
    from triptych.media.readers.pdf.fonts import BorrowedLetters
    from triptych.media.readers.pdf.source import PageSource

    with _opened(data) as document, PageSource.open(data, number, len(document)) as source:
        if is_checked:
            damage.check_page(source.file, source.page, document[number - 1])
        image = _render(document[number - 1], dpi)
        borrowed = BorrowedLetters.on_page(source.page, document, number)
        mended = source.mended(borrowed.undrawn)
    # A borrowed letter was blank wherever it was read before the host had its font.
    if not mended:
        return RenderedPage(image, is_mended=borrowed.has_any)
    with _opened(mended) as document, PageSource.open(mended, 1, len(document)) as source:
        mended_image = _render(document[0], dpi)
        if is_checked:
            BorrowedLetters.on_page(source.page, document, 1).check_drawn()
    return RenderedPage(mended_image, is_mended=borrowed.has_any or mended_image != image)


def _render(page: pypdfium2.PdfPage, dpi: int) -> Image:
    image: Image = page.render(scale=dpi / POINTS_PER_INCH).to_pil()
    return image


@contextmanager
def _opened(data: bytes) -> Iterator[pypdfium2.PdfDocument]:
    if _is_truncated(data):
        raise InvalidRequest("the PDF is truncated: its end is missing")
    try:
        with pypdfium2.PdfDocument(data) as document:
            # The pages of these two hold only a note that asks for Adobe's viewer.
            if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
                raise InvalidRequest("the PDF is a dynamic XFA form; print it to an ordinary PDF")
            if document.count_attachments() and _is_portfolio(data):
                raise InvalidRequest("the PDF is a portfolio; send the documents that it holds")
            document.init_forms()
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise InvalidRequest("the PDF is encrypted; remove its password first") from None
        raise InvalidRequest(f"the PDF is damaged, or has no pages: {error}") from None


def _is_portfolio(data: bytes) -> bool:
    from triptych.media.readers.pdf.source import parsed

    with parsed(data) as file:
        return "/Collection" in file.Root


def _is_truncated(data: bytes) -> bool:
    """PDFium would mend such a file, and silently leave out what it has lost.

    Each saved revision ends with `startxref`, so no content may follow the last one.
    """
    end = data.rfind(b"startxref")
    return end < 0 or bool(START_OF_CONTENT.search(data, end))
