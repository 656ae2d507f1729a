"""A PDF, whose pages are images once they are rendered."""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace

from triptych import v1 as pb
from triptych.errors import InvalidRequest, TriptychError
from triptych.media.image.decoding import ImageHeader
from triptych.media.pdf import POINTS_PER_INCH, PageSize, RenderedPage
from triptych.multimodal.image import Decoder, ImageProcessor
from triptych.multimodal.item import MediaItem
from triptych.multimodal.keys import CacheKeys
from triptych.protocol.sampling import PREDICTION_CHARACTERS
from triptych.rpc.admission import Reservation
from triptych.settings import Limits

RENDERING_BYTES_PER_PIXEL = 12  # the pixels as they arrive from the reader, and the image
LEGIBLE_PIXELS = 2048 * 2048  # under a lower limit, halving could leave a page unreadable
PAGES_FOR_EACH_READER = 16  # each reader holds a copy of the file, so only long ones get several
MENDED_REVISION = 2  # as `reading_revision` counts
# For a file's text layer: the processor time after which no page is begun, and the longest wait.
SKIM_SECONDS, SKIM_TIMEOUT_SECONDS = 0.1, 10


class DocumentProcessor(ImageProcessor):
    """Measures and renders in a reader, which opens the file once for all of its pages."""

    reader_class = "triptych.media.pdf.file:PdfFile"

    async def measure(self, memory: Reservation) -> list[MediaItem]:
        limits = self.context.settings
        sizes = await self.reader.call("measure", self.file.pages, limits.max_pages)
        self._renders = asyncio.Semaphore(math.ceil(len(sizes) / PAGES_FOR_EACH_READER))
        pages = [pdf_page(number, points, self.file.dpi, limits) for number, points in sizes]
        keys = CacheKeys(self.data)
        items = await self.context.run(lambda: [self._item(keys, *page) for page in pages])
        if self.context.model:
            return items
        numbers, source = [number for number, _ in sizes], self.file.source
        shows_text = isinstance(source, pb.Document) and source.text_layer
        texts = await (
            self.reader.call("read_text", numbers) if shows_text else self._skim(numbers)
        )
        return [
            replace(item, text_layer=texts.get(number, ""), shows_text=shows_text)
            for item, number in zip(items, numbers, strict=True)
        ]

    async def _skim(self, numbers: list[int]) -> dict[int, str]:
        """The text is only for drafts, so trouble in reading it fails no request."""
        texts: dict[int, str] = {}
        with suppress(TriptychError, TimeoutError):
            async with asyncio.timeout(SKIM_TIMEOUT_SECONDS):
                texts = await self.reader.call("skim", numbers, PREDICTION_CHARACTERS, SKIM_SECONDS)
        return texts

    async def _decoder(self, item: MediaItem) -> Decoder:
        """The page is rendered at once, so that no thread waits for a reader that hangs."""
        page = item.message.page
        async with self._renders:
            rendered: RenderedPage = await self.reader.call("render", page.number, page.dpi)
        if rendered.image.size != item.size:
            raise InvalidRequest("the PDF is damaged: the page has two different sizes")
        return lambda: rendered.image, lambda: MENDED_REVISION if rendered.is_mended else 0


def pdf_page(
    number: int, points: PageSize, dpi: int, limits: Limits
) -> tuple[ImageHeader, pb.Page]:
    """A page that is too large is halved, which is exact for a scan at a point to the pixel."""
    width, height = _pixels(points, dpi)
    while dpi > 1 and width * height > limits.max_image_pixels >= LEGIBLE_PIXELS:
        width, height = _pixels(points, dpi := dpi // 2)
    if not 0 < width * height <= limits.max_image_pixels:
        raise InvalidRequest(
            f"page {number} would have {width} x {height} pixels at {dpi} dpi (--pdf-dpi), and "
            f"the limit is {limits.max_image_pixels} (--max-image-pixels)"
        )
    header = ImageHeader((width, height), RENDERING_BYTES_PER_PIXEL * width * height)
    return header, pb.Page(number=number, dpi=dpi)


def _pixels(points: PageSize, dpi: int) -> tuple[int, int]:
    scale = dpi / POINTS_PER_INCH
    return math.ceil(points[0] * scale), math.ceil(points[1] * scale)
