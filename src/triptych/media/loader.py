"""The one way that the gateway and the encoders take in a request's files."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from PIL.Image import Image

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.media.budgets import FileBudget, PixelMemory
from triptych.media.clips.measuring import ClipMeasurer
from triptych.media.documents import PageHeader, pdf_page, picture_pages
from triptych.media.embedding_files import is_safetensors, read_embedding_file
from triptych.media.expansion import ImageExpander, Tiling
from triptych.media.loaded import CacheKeys, LoadedImage
from triptych.media.pictures import load_picture, reading_revision, reduced_size
from triptych.media.readers import pdf
from triptych.media.readers.pages import select_pages
from triptych.media.readers.pool import ReaderPool
from triptych.media.resolution import Resolution
from triptych.media.sources import Attachment, image_bytes, naming_in_errors
from triptych.protocol.names import modality_name
from triptych.rpc.admission import Reservation
from triptych.rpc.tasks import all_of
from triptych.settings import DEFAULT_PDF_DPI, MediaSettings

Result = TypeVar("Result")

FILES_AT_ONCE = 8  # of one request
DECODES_AT_ONCE = min(8, os.cpu_count() or 1)  # likewise
# Reading an embedding file copies its values, widens them to float32, and joins its tensors.
READING_BYTES_PER_FILE_BYTE = 5


@dataclass(frozen=True)
class WantedFile:
    """A file, and what a request wants of it."""

    source: Attachment | bytes  # the bytes, if they came apart for several images to share
    attachment: int  # its place among the request's files
    detail: "pb.ImageDetail.ValueType"
    resolution: Resolution
    pages: str = ""
    dpi: int = DEFAULT_PDF_DPI
    modality: "pb.Modality.ValueType" = pb.MODALITY_UNSPECIFIED
    no_store: bool = False
    most_tokens: int | None = None  # for a video that may be given fewer frames, so as to fit

    @property
    def name(self) -> str:
        is_document = (self.pages and not self.modality) or isinstance(self.source, pb.Document)
        kind = "document" if is_document else modality_name(self.modality)
        return f"{kind} {self.attachment + 1}"


@dataclass(frozen=True)
class ImageDecoder:
    """The work on one image that may turn out not to be needed. Call each on a thread."""

    pixels: Callable[[], Image]
    revision: Callable[[], int]  # as `reading_revision` counts


class ImageLoader:
    """The reader of a request's images, which fetches, measures and hashes them within limits.

    It decodes no picture until asked to, so a request that passes a limit is refused quickly.
    """

    def __init__(
        self, family: ImageExpander, settings: MediaSettings, keep_embeddings: bool
    ) -> None:
        folder = settings.allowed_media_path
        if folder and not folder.expanduser().is_dir():
            raise StartupError(f"--allowed-media-path {folder} is not a folder")
        self.pixel_memory = PixelMemory(settings)
        self._family = family
        self._settings = settings
        self._keep_embeddings = keep_embeddings
        # Threads of its own, so that text never queues behind images.
        self._threads = ThreadPoolExecutor(DECODES_AT_ONCE, "images")
        self.readers = ReaderPool(settings.media_timeout_seconds)
        self._clips = ClipMeasurer(family, settings, self.readers)

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function on the threads that are kept for image work.

        If cancelled, it waits for a call that has begun, whose memory must stay counted.
        """
        call = self._threads.submit(function, *arguments)
        try:
            return await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            call.cancel()
            while not call.done():
                with suppress(asyncio.CancelledError, Exception):
                    await asyncio.wrap_future(call)
            raise
        finally:
            del call  # it holds the error, which holds this frame

    async def load(self, files: Sequence[WantedFile], memory: Reservation) -> list[LoadedImage]:
        """Load each file's chosen pages, and count what they hold in `memory`."""
        several = {file.attachment for file in files if file.pages or file.modality}
        self._check_counts(
            files=len(several) + sum(not (file.pages or file.modality) for file in files),
            pages=sum(bool(file.pages) for file in files),
        )
        concurrency = asyncio.Semaphore(FILES_AT_ONCE)
        budget = FileBudget(self._settings, memory)
        shared = {id(file.source): file.source for file in files if isinstance(file.source, bytes)}
        budget.add_file_bytes(sum(map(len, shared.values())))

        async def load_one(file: WantedFile) -> list[LoadedImage]:
            async with concurrency:
                with naming_in_errors(file.name):
                    return await self._load_file(file, budget, memory)

        images = [image for pages in await all_of(map(load_one, files)) for image in pages]
        self._check_counts(files=0, pages=sum(image.is_page for image in images))
        return images

    async def decoder_for(self, image: LoadedImage) -> ImageDecoder:
        """A PDF's page is rendered at once, so that no thread waits for a reader that hangs."""
        page = image.image.page
        if not page.dpi:
            file = image.file, self._settings, page.number or 1
            return ImageDecoder(
                partial(load_picture, *file, image.reduction), partial(reading_revision, *file)
            )
        rendered = await self.readers.call(pdf.render_page, image.file, page.number, page.dpi)
        if rendered.image.size != image.size:
            raise InvalidRequest("the PDF is damaged: the page has two different sizes")
        return ImageDecoder(lambda: rendered.image, lambda: 2 if rendered.is_mended else 0)

    async def verify(self, images: list[LoadedImage], memory: Reservation) -> None:
        """Decode each picture in full, for a caller that will not have an encoder do so."""
        concurrency = asyncio.Semaphore(DECODES_AT_ONCE)

        async def verify_one(image: LoadedImage) -> None:
            async with concurrency:
                share = await self.pixel_memory.take(image.decoding_bytes, memory)
                with share, image.named_in_errors():
                    await self.run((await self.decoder_for(image)).pixels)

        await all_of(verify_one(image) for image in images if image.decoding_bytes)

    def _check_counts(self, files: int, pages: int) -> None:
        for count, things, limit in [
            (files, "images", self._settings.max_images),
            (pages, "pages", self._settings.max_pages),
        ]:
            if count > limit:
                raise InvalidRequest(
                    f"the request has {count} {things}, over the limit of {limit} (--max-{things})"
                )

    async def _load_file(
        self, file: WantedFile, budget: FileBudget, memory: Reservation
    ) -> list[LoadedImage]:
        file = replace(file, detail=_effective_detail(file.detail))
        if file.modality:
            self._family.clips(file.modality)  # which refuses, before the file is fetched
        data = file.source
        if not isinstance(data, bytes):
            data = await image_bytes(data, self._settings, budget)
        if is_safetensors(data):
            return [await self._load_embeddings(file, data, memory)]
        if file.modality == pb.MODALITY_VIDEO:
            return await self._clips.video(data, file.attachment, file.resolution, file.most_tokens)
        if file.modality == pb.MODALITY_AUDIO:
            return await self._clips.audio(data, file.attachment, file.pages)
        if not pdf.is_pdf(data):
            return await self.run(self._measure_pictures, file, data)
        limits = self._settings
        sizes = await self.readers.call(pdf.measure_pages, data, file.pages, limits.max_pages)
        pages = [pdf_page(number, points, file.dpi, limits) for number, points in sizes]
        return await self.run(self._measure_pages, file, data, pages)

    async def _load_embeddings(
        self, file: WantedFile, data: bytes, memory: Reservation
    ) -> LoadedImage:
        def read() -> LoadedImage:
            select_pages(file.pages, count=1, most=1)
            embeddings = read_embedding_file(data, self._family, file.modality)
            if not file.modality:
                file.resolution.check_tokens(embeddings.expansion)
            image = pb.Image(detail=file.detail, modality=file.modality)
            kept = embeddings if self._keep_embeddings else None
            key = CacheKeys(data).of(image)
            return LoadedImage(
                image, embeddings.expansion, key, data, file.attachment, embeddings=kept
            )

        with await self.pixel_memory.take(READING_BYTES_PER_FILE_BYTE * len(data), memory):
            loaded = await self.run(read)
        if loaded.embeddings:
            memory.add_regardless(loaded.embeddings.rows.nbytes)
        return loaded

    def _measure_pictures(self, file: WantedFile, data: bytes) -> list[LoadedImage]:
        return self._measure_pages(file, data, picture_pages(data, file.pages, self._settings))

    def _measure_pages(
        self, file: WantedFile, data: bytes, pages: list[PageHeader]
    ) -> list[LoadedImage]:
        keys = CacheKeys(data)
        has_separate_tiles = self._family.tiling is Tiling.SEPARATE

        def measure(header: PageHeader) -> LoadedImage:
            reading = file.resolution.read(header.picture, file.detail == pb.IMAGE_DETAIL_LOW)
            image = pb.Image(
                detail=pb.IMAGE_DETAIL_LOW if reading.low_detail else pb.IMAGE_DETAIL_UNSPECIFIED,
                page=header.page,
                processor_options=reading.options if reading.options.ByteSize() else None,
            )
            return LoadedImage(
                image,
                reading.expansion,
                keys.of(image),
                data,
                file.attachment,
                size=reduced_size(header.picture.size, reading.reduction),
                reduction=reading.reduction,
                separate_tiles=reading.expansion.tiles if has_separate_tiles else 0,
                decoding_bytes=header.picture.decoding_bytes_at(reading.reduction),
                no_store=file.no_store,
            )

        return [measure(header) for header in pages]


def _effective_detail(detail: "pb.ImageDetail.ValueType") -> "pb.ImageDetail.ValueType":
    """High detail is the model's own default, so the two share their cache keys."""
    if detail not in pb.ImageDetail.values():
        raise InvalidRequest(f"detail {detail} is not known")
    return pb.IMAGE_DETAIL_UNSPECIFIED if detail == pb.IMAGE_DETAIL_HIGH else detail
