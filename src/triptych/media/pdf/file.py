"""Measures and renders a PDF's pages.

PDFium draws them, and reports nothing of what it leaves out. So qpdf looks at each page too, to
refuse one that is damaged, and to rewrite what PDFium would not draw as other viewers do.
"""

import io
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property

import pikepdf
import pypdfium2
from PIL.Image import Image
from pypdfium2 import raw as pdfium

from triptych.errors import InvalidRequest
from triptych.media.pages import select_pages
from triptych.media.pdf import POINTS_PER_INCH, PageSize, RenderedPage
from triptych.media.pdf.annotations import has_markup, mend_annotations
from triptych.media.pdf.damage import DamageCheck
from triptych.media.pdf.fonts import BorrowedLetters, embed_host_fonts
from triptych.media.pdf.layers import Layers
from triptych.media.pdf.text import as_paragraphs, page_text

MOST_TEXT_CHARACTERS = 2**21
START_OF_CONTENT = re.compile(rb"\d\s+obj\b|\bxref\b")


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise InvalidRequest("the PDF is encrypted; remove its password first") from None
        raise InvalidRequest(f"the PDF is damaged, or has no pages: {error}") from None
    # The other kinds come of an object that has another type than the format demands.
    except (pikepdf.PikepdfError, TypeError, ValueError, LookupError, AttributeError) as error:
        cause = str(error).rpartition(">")[2].lstrip(": ")  # less the name of our stream
        raise InvalidRequest(f"the PDF is damaged: {cause[:200]}") from None


class PdfFile:
    """An open PDF. Use it through a `ReaderFile`."""

    @_refusing_damage()
    def __init__(self, data: bytes) -> None:
        if _is_truncated(data):
            raise InvalidRequest("the PDF is truncated: its end is missing")
        self._data = data
        self.document = document = pypdfium2.PdfDocument(data)
        # The pages of these two hold only a note that asks for Adobe's viewer.
        if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
            raise InvalidRequest("the PDF is a dynamic XFA form; print it to an ordinary PDF")
        if document.count_attachments() and "/Collection" in self._objects.Root:
            raise InvalidRequest("the PDF is a portfolio; send the documents that it holds")
        document.init_forms()

    def count_pages(self) -> int:
        return len(self.document)

    @_refusing_damage()
    def measure(self, choice: str, most: int) -> list[tuple[int, PageSize]]:
        """The number and size of each chosen page."""
        numbers = select_pages(choice, len(self.document), most)
        return [(number, self.document.get_page_size(number - 1)) for number in numbers]

    @_refusing_damage()
    def skim(self, numbers: list[int], characters: int, seconds: float) -> dict[int, str]:
        """The text layers of as many of the pages as those limits allow, by their numbers."""
        texts: dict[int, str] = {}
        deadline = time.process_time() + seconds
        for number in numbers:
            if characters <= 0 or time.process_time() > deadline:
                break
            with closing(self.document[number - 1]) as page:
                texts[number] = as_paragraphs(page_text(page, characters))
            characters -= len(texts[number])
        return texts

    @_refusing_damage()
    def read_text(self, numbers: list[int]) -> dict[int, str]:
        """The pages' whole text layers, line by line."""
        texts, room = {}, MOST_TEXT_CHARACTERS
        for number in numbers:
            with closing(self.document[number - 1]) as page:
                texts[number] = page_text(page, 2 * MOST_TEXT_CHARACTERS)
            if (room := room - len(texts[number])) < 0:
                raise InvalidRequest(f"its text layer has over {MOST_TEXT_CHARACTERS} characters")
        return texts

    @_refusing_damage()
    def render(self, number: int, dpi: int, is_checked: bool = True) -> RenderedPage:
        """The page as a viewer shows it, with its annotations and what was typed into its forms."""
        source = self._objects.pages[number - 1]
        with closing(self.document[number - 1]) as page:
            if is_checked:
                self._damage.check_page(source, page)
            image, borrowed = _draw(page, dpi), BorrowedLetters.on_page(source, page)
        # A borrowed letter was blank wherever it was read before the host had its font.
        if not (borrowed.undrawn or has_markup(source) or Layers(self._objects).misread()):
            return RenderedPage(image, is_mended=borrowed.has_any)
        copy = self._copy_of(source)
        layers = Layers(copy)
        mend_annotations(copy, copy.pages[0], layers)
        layers.mend()
        mended, borrowed = _draw_only_page(copy, dpi)
        if borrowed.undrawn:
            embed_host_fonts(copy, copy.pages[0], borrowed.undrawn)
            mended, left = _draw_only_page(copy, dpi)
            if is_checked:
                left.check_drawn()
        return RenderedPage(mended, is_mended=borrowed.has_any or mended != image)

    @cached_property
    def _objects(self) -> pikepdf.Pdf:
        objects = pikepdf.Pdf.open(io.BytesIO(self._data))
        if len(objects.pages) != len(self.document):
            raise InvalidRequest("the PDF is damaged: some of its pages are missing")
        return objects

    @cached_property
    def _damage(self) -> DamageCheck:
        return DamageCheck(self._objects)

    def _copy_of(self, page: pikepdf.Page) -> pikepdf.Pdf:
        """A file of this page alone, which is free to change."""
        copy, root = pikepdf.Pdf.new(), self._objects.Root
        copy.pages.append(page)
        for key in root.keys() & {"/AcroForm", "/OCProperties"}:
            copy.Root[key] = copy.copy_foreign(self._objects.make_indirect(root[key]))
        return copy


def _draw(page: pypdfium2.PdfPage, dpi: int) -> Image:
    image: Image = page.render(scale=dpi / POINTS_PER_INCH).to_pil()
    return image


def _draw_only_page(file: pikepdf.Pdf, dpi: int) -> tuple[Image, BorrowedLetters]:
    as_is = pikepdf.StreamDecodeLevel.none
    file.save(saved := io.BytesIO(), compress_streams=False, stream_decode_level=as_is)
    with pypdfium2.PdfDocument(saved.getvalue()) as document:
        document.init_forms()
        with closing(document[0]) as page:
            image = _draw(page, dpi)
            pdfium.FPDFPage_Flatten(page, pdfium.FLAT_NORMALDISPLAY)  # to list annotations' text
        return image, BorrowedLetters.on_page(file.pages[0], document[0])


def _is_truncated(data: bytes) -> bool:
    """PDFium would mend such a file, and silently leave out what it has lost.

    Each saved revision ends with `startxref`, so no content may follow the last one.
    """
    end = data.rfind(b"startxref")
    return end < 0 or bool(START_OF_CONTENT.search(data, end))
