"""Counts a document's pages, reads them, and cuts one out. Call these through a `ReaderPool`.

Sending a whole file once for each of its pages would cost the square of its length.
"""

import io
import math
import warnings
from functools import lru_cache
from pathlib import Path

import pypdfium2
from PIL import Image

from triptych.errors import InvalidRequest
from triptych.media import pdf
from triptych.media.image.tiff import frame_of_page, page_frames, pixel_stretch
from triptych.media.pages import select_pages
from triptych.media.pdf.file import PdfFile
from triptych.settings import DEFAULT_MAX_PIXELS, DEFAULT_PDF_DPI
from triptych_cli.batch.question import HEAD_BYTES, MOST_PAGES, TIFF_SIGNATURES

PNG_MODES = ("1", "L", "RGB")  # which a PNG holds exactly

warnings.filterwarnings("ignore", module=r"PIL\.")


def list_pages(path: str, choice: str) -> list[int]:
    """The numbers of the chosen pages. There are none if it is neither a PDF nor a TIFF."""
    try:
        if _head(path).startswith(TIFF_SIGNATURES):
            with Image.open(path, formats=["TIFF"]) as tiff:
                count = len(list(page_frames(tiff))) or 1
        elif pdf.is_pdf(data := Path(path).read_bytes()):
            count = len(PdfFile(data).document)
        else:
            return []
    except (InvalidRequest, MemoryError):
        raise
    except Exception as error:  # Pillow raises many kinds on a damaged file
        raise InvalidRequest(f"its pages cannot be counted: {error}") from None
    return sorted(set(select_pages(choice, count, MOST_PAGES)))


def read_texts(path: str, choice: str) -> list[str]:
    if not pdf.is_pdf(_head(path)):
        return []
    file = open_pdf(path)
    return list(file.read_text(select_pages(choice, file.count_pages(), MOST_PAGES)).values())


def cut_page(path: str, number: int) -> bytes | None:
    """A smaller file that has this page alone, with the same pixels, if one can be made."""
    try:
        is_tiff = _head(path).startswith(TIFF_SIGNATURES)
        content = _cut_tiff(path, number) if is_tiff else _cut_pdf(path, number)
        return content if content and len(content) < Path(path).stat().st_size else None
    except Exception:  # the gateway gets the whole file, and names the fault
        return None


def _cut_pdf(path: str, number: int) -> bytes | None:
    """A page can depend on the rest of its file, by a form or a hidden layer, so this compares."""
    scale = DEFAULT_PDF_DPI / pdf.POINTS_PER_INCH
    whole = open_pdf(path)
    [(_, size)] = whole.measure(str(number), 1)
    if math.prod(size) * scale**2 > DEFAULT_MAX_PIXELS:
        return None
    with pypdfium2.PdfDocument.new() as single:
        single.import_pages(whole.document, [number - 1])
        single.save(file := io.BytesIO())
    cut = PdfFile(content := file.getvalue())
    one, other = (
        each.render(page, DEFAULT_PDF_DPI, is_checked=False).image
        for each, page in [(cut, 1), (whole, number)]
    )
    return content if cut.measure("", 1) == [(1, size)] and one == other else None


def open_pdf(path: str) -> PdfFile:
    """A reader keeps the last one open, for its next page."""
    status = Path(path).stat()
    return _open_pdf(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=1)
def _open_pdf(path: str, version: object) -> PdfFile:
    return PdfFile(Path(path).read_bytes())


def _cut_tiff(path: str, number: int) -> bytes | None:
    # Given a path, Pillow maps a grey page into memory, and garbles one that lies on its side.
    with Path(path).open("rb") as source, Image.open(source, formats=["TIFF"]) as tiff:
        tiff.seek(frame_of_page(tiff, number))
        tiff.info.pop("xmp", None)  # as the server does, or Pillow would obey an orientation there
        if tiff.mode not in PNG_MODES or tiff.width * tiff.height > DEFAULT_MAX_PIXELS:
            return None
        if pixel_stretch(tiff) != (1, 1):
            return None
        tiff.load()  # which turns it upright
        profile = tiff.info.get("icc_profile")
        tiff.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=profile)
    return file.getvalue()


def _head(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(HEAD_BYTES)
