"""The one way that the gateway and the encoders take in a request's files."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.media.budgets import FileBudget, check_file_size, is_safetensors
from triptych.media.image.decoding import read_page_headers
from triptych.media.pdf import is_pdf
from triptych.media.sandbox.pool import ReaderFile
from triptych.media.sources import file_bytes, naming_in_errors
from triptych.models.family import Family
from triptych.multimodal.audio import AudioProcessor
from triptych.multimodal.document import DocumentProcessor
from triptych.multimodal.embeddings import EmbeddingsProcessor
from triptych.multimodal.image import ImageProcessor
from triptych.multimodal.item import MediaFile, MediaItem
from triptych.multimodal.processor import DECODES_AT_ONCE, MediaContext, MediaProcessor
from triptych.multimodal.video import VideoProcessor
from triptych.rpc.admission import Reservation
from triptych.rpc.tasks import all_of
from triptych.settings import MediaSettings

FILES_AT_ONCE = 8  # of one request
PROCESSORS: dict[int, type[MediaProcessor]] = {
    pb.MODALITY_UNSPECIFIED: ImageProcessor,
    pb.MODALITY_VIDEO: VideoProcessor,
    pb.MODALITY_AUDIO: AudioProcessor,
}


class MediaLoader:
    """Fetches each file, and has its processor measure it. Only an encoder gives its `model`."""

    def __init__(
        self,
        family: Family,
        settings: MediaSettings,
        model: pb.ModelIdentity | None = None,
        has_store: bool = False,
    ) -> None:
        folder = settings.allowed_media_path
        if folder and not folder.expanduser().is_dir():
            raise StartupError(f"--allowed-media-path {folder} is not a folder")
        self.context = MediaContext(family, settings, model, has_store)
        self._settings = settings

    async def load(self, files: Sequence[MediaFile], memory: Reservation) -> list[MediaItem]:
        """Each file's items, in order. What they hold is counted in `memory`."""
        several = {file.attachment for file in files if file.pages or file.modality}
        self._check_counts(
            files=len(several) + sum(not (file.pages or file.modality) for file in files),
            pages=sum(bool(file.pages) for file in files),
        )
        concurrency = asyncio.Semaphore(FILES_AT_ONCE)
        budget = FileBudget(self._settings, memory)
        shared = {id(file.source): file.source for file in files if isinstance(file.source, bytes)}
        budget.add_file_bytes(sum(map(len, shared.values())))

        async def load_one(file: MediaFile) -> list[MediaItem]:
            async with concurrency:
                with naming_in_errors(file.name):
                    return await self._load_file(file, budget, memory)

        items = [item for found in await all_of(map(load_one, files)) for item in found]
        self._check_counts(files=0, pages=sum(item.is_page for item in items))
        if not self.context.model:  # a gateway keeps its items until their answer ends
            for item in items:
                item.processor.put_away()
        return items

    async def verify(self, items: list[MediaItem], memory: Reservation) -> None:
        """Decode each image in full, for a caller that will not have an encoder do so."""
        concurrency = asyncio.Semaphore(DECODES_AT_ONCE)

        async def verify_one(item: MediaItem) -> None:
            async with concurrency:
                with naming_in_errors(item.name):
                    await item.processor.verify(item, memory)

        await all_of(map(verify_one, items))

    async def count_pages(self, data: bytes) -> int:
        check_file_size(data, len(data), self._settings, "document")
        if is_pdf(data):
            reader = ReaderFile(self.context.readers, DocumentProcessor.reader_class, data)
            return int(await reader.call("count_pages"))
        count, _ = await self.context.run(read_page_headers, data, self._settings, "1")
        return count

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
        self, file: MediaFile, budget: FileBudget, memory: Reservation
    ) -> list[MediaItem]:
        self.context.family.encoder(file.modality)  # which may refuse, before the file is fetched
        file, data = replace(file, detail=_effective_detail(file.detail)), file.source
        if not isinstance(data, bytes):
            data = await file_bytes(data, self._settings, budget)
        processor = PROCESSORS[file.modality]
        if is_safetensors(data):
            processor = EmbeddingsProcessor
        elif processor is ImageProcessor and is_pdf(data):
            processor = DocumentProcessor
        return await processor(self.context, file, data).measure(memory)


def _effective_detail(detail: "pb.ImageDetail.ValueType") -> "pb.ImageDetail.ValueType":
    """High detail is the model's own default, so the two share their cache keys."""
    if detail not in pb.ImageDetail.values():
        raise InvalidRequest(f"detail {detail} is not known")
    return pb.IMAGE_DETAIL_UNSPECIFIED if detail == pb.IMAGE_DETAIL_HIGH else detail
