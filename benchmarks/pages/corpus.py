"""The pages of a folder of PDFs."""

import io
from dataclasses import dataclass
from pathlib import Path

from triptych.media.pdf.file import PdfFile
from triptych.settings import DEFAULT_PDF_DPI

MODEL = "ibm-granite/granite-docling-258M"
PROMPT = "Convert this page to docling."
MAX_TOKENS = 3072  # or one page that loops would decide a race


@dataclass(frozen=True)
class Page:
    """One page, in each form that a contestant takes."""

    file: Path
    number: int
    png: bytes
    text: str

    @property
    def kind(self) -> str:
        """A file's folder names its kind."""
        return self.file.parent.name


def read_pages(folder: Path) -> list[Page]:
    pages = []
    for file in sorted(folder.rglob("*.pdf")):
        pdf = PdfFile(file.read_bytes())
        for number in range(1, pdf.count_pages() + 1):
            pdf.render(number, DEFAULT_PDF_DPI).image.save(png := io.BytesIO(), "PNG")
            pages.append(Page(file, number, png.getvalue(), pdf.skim([number], 10**6, 60)[number]))
    return pages
