"""Shows a file's pages, and turns them. Call these functions through a `ReaderPool`."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pikepdf
from PIL import Image, ImageOps

from triptych.errors import InvalidRequest
from triptych.media import pdf
from triptych.media.image.tiff import page_frames, pixel_stretch
from triptych.media.pages import select_pages
from triptych_cli.batch.question import HEAD_BYTES
from triptych_cli.batch.sources.pages import open_pdf

PREVIEW_PIXELS = 1700 * 2200  # a letter at 200 dpi
MOST_PAGES = 1000  # whose previews are held at once

with suppress(ImportError):  # the base install lacks it
    from pillow_heif import register_heif_opener

    register_heif_opener()


def previews(path: str, choice: str) -> list[bytes]:
    """Each chosen page as a grey PNG."""
    with _refusing_damage():
        pages = _pdf_pages(path, choice) if _is_pdf(path) else _image_pages(path, choice)
        return list(map(_preview, pages))


def turned_preview(preview: bytes, angle: int) -> bytes:
    return _as_png(Image.open(io.BytesIO(preview)).rotate(-angle, expand=True))


def turned(path: str, choice: str, angles: list[int]) -> bytes:
    """The chosen pages, each turned clockwise by its angle, with no loss."""
    file = io.BytesIO()
    with _refusing_damage():
        if _is_pdf(path):
            with pikepdf.open(path) as document:
                numbers = select_pages(choice, len(document.pages), MOST_PAGES)
                for number, angle in dict(zip(numbers, angles, strict=True)).items():
                    document.pages[number - 1].rotate(angle, relative=True)
                document.pages[:] = [document.pages[number - 1] for number in numbers]
                document.save(file, deterministic_id=not document.is_encrypted)
        else:
            pages = zip(_image_pages(path, choice), angles, strict=True)
            first, *rest = (page.rotate(-angle, expand=True) for page, angle in pages)
            first.save(file, "TIFF", save_all=True, append_images=rest, compression="tiff_deflate")
    return file.getvalue()


def _preview(page: Image.Image) -> bytes:
    scale = min(math.sqrt(PREVIEW_PIXELS / (page.width * page.height)), 2)
    paper = Image.new("RGBA", page.size, "white")
    grey = ImageOps.scale(Image.alpha_composite(paper, page.convert("RGBA")).convert("L"), scale)
    return _as_png(grey)


def _as_png(page: Image.Image) -> bytes:
    page.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


def _pdf_pages(path: str, choice: str) -> Iterator[Image.Image]:
    file = open_pdf(path)
    for number, points in file.measure(choice, MOST_PAGES):
        dpi = pdf.POINTS_PER_INCH * math.sqrt(PREVIEW_PIXELS / math.prod(points))
        yield file.render(number, math.ceil(dpi)).image


def _image_pages(path: str, choice: str) -> Iterator[Image.Image]:
    """As a viewer shows them. Only a TIFF has pages to choose from."""
    with Path(path).open("rb") as source, Image.open(source) as file:
        frames = list(page_frames(file))
        for number in select_pages(choice, len(frames), MOST_PAGES) if frames else [0]:
            file.seek(frames[number - 1] if frames else 0)
            wider, taller = pixel_stretch(file)
            page = ImageOps.exif_transpose(file)
            page = page.convert("RGBA") if page.has_transparency_data else page
            page = page.resize((round(page.width * wider), round(page.height * taller)))
            page.info = {"icc_profile": file.info.get("icc_profile")}
            yield page


def _is_pdf(path: str) -> bool:
    with Path(path).open("rb") as file:
        return pdf.is_pdf(file.read(HEAD_BYTES))


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow raises many kinds on a damaged file
        raise InvalidRequest(str(error)) from None
