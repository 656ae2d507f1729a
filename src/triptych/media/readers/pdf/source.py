"""A page's objects, as qpdf parses them, and a copy of the page that PDFium draws in full."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import pikepdf
from pikepdf import Dictionary, Pdf

from triptych.errors import InvalidRequest
from triptych.media.readers.pdf.annotations import mend_annotations
from triptych.media.readers.pdf.fonts import UndrawnLetters, embed_host_fonts
from triptych.media.readers.pdf.layers import Layers

DRAWN_FROM_CATALOGUE = {"/Type", "/Pages", "/AcroForm", "/OCProperties"}


@contextmanager
def parsed(data: bytes) -> Iterator[Pdf]:
    try:
        with Pdf.open(io.BytesIO(data)) as file:
            yield file
    # The second kinds come of an object that has another type than the format demands.
    except (pikepdf.PikepdfError, TypeError, ValueError, LookupError, AttributeError) as error:
        cause = str(error).rpartition(">")[2].lstrip(": ")  # less the name of our stream
        raise InvalidRequest(f"the PDF is damaged: {cause[:200]}") from None


@dataclass(frozen=True)
class PageSource:
    """One page of a parsed file, which is free to change."""

    file: Pdf
    page: pikepdf.Page

    @classmethod
    @contextmanager
    def open(cls, data: bytes, number: int, count: int) -> Iterator[Self]:
        with parsed(data) as file:
            if len(file.pages) != count:
                raise InvalidRequest(
                    f"the PDF is damaged: it has {len(file.pages)} of {count} pages"
                )
            yield cls(file, file.pages[number - 1])

    def mended(self, undrawn: UndrawnLetters) -> bytes | None:
        """A PDF of this page alone, unless the page needs no change."""
        layers = Layers(self.file)
        embed_host_fonts(self.file, self.page, undrawn)
        if not any([undrawn, layers.pin_hidden(), mend_annotations(self.file, self.page, layers)]):
            return None
        root = self.file.Root
        for key in root.keys() - DRAWN_FROM_CATALOGUE:
            del root[key]
        root.Pages = self.page.Parent = self.file.make_indirect(
            Dictionary(Type=pikepdf.Name.Pages, Kids=[self.page.obj], Count=1)
        )
        self.file.save(
            copy := io.BytesIO(),
            compress_streams=False,
            stream_decode_level=pikepdf.StreamDecodeLevel.none,
            fix_metadata_version=False,
        )
        return copy.getvalue()
