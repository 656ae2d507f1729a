"""The one way that the gateway and the encoders take in a request's images."""

import asyncio
import hashlib
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.media.budgets import FileBudget, PixelMemory
from triptych.media.embedding_files import EmbeddingFile, is_safetensors, read_embedding_file
from triptych.media.expansion import Expansion, ImageExpander, Tiling
from triptych.media.pictures import load_picture, read_header
from triptych.media.sources import image_bytes, naming_image_in_errors
from triptych.rpc.admission import Reservation
from triptych.rpc.tasks import all_of
from triptych.settings import MediaSettings

Result = TypeVar("Result")

IMAGES_AT_ONCE = 8  # of one request
# Reading an embedding file copies its values, widens them to float32, and joins its tensors.
READING_BYTES_PER_FILE_BYTE = 5


@dataclass(frozen=True)
class LoadedImage:
    """One image of a request: its bytes, its cache key, and the tokens that stand for it."""

    image: pb.Image  # as bytes, whatever it came as
    expansion: Expansion
    key: str  # covers all that changes the embeddings of a given model
    size: tuple[int, int] = (0, 0)
    separate_tiles: int = 0  # how many it has, if each can be encoded and placed by itself
    embeddings: EmbeddingFile | None = None
    decoding_bytes: int = 0  # the most memory that decoding the picture takes

    @property
    def low_detail(self) -> bool:
        return self.image.detail == pb.IMAGE_DETAIL_LOW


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
        self._threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "images")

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

    async def load(self, images: Sequence[pb.Image], memory: Reservation) -> list[LoadedImage]:
        """Load a request's images, several at a time, and count what they hold in `memory`."""
        settings = self._settings
        if len(images) > settings.max_images:
            raise InvalidRequest(
                f"the request has {len(images)} images, over the limit of {settings.max_images} "
                "(--max-images)"
            )
        concurrency = asyncio.Semaphore(IMAGES_AT_ONCE)
        budget = FileBudget(settings, memory)

        async def load_one(index: int, image: pb.Image) -> LoadedImage:
            async with concurrency:
                with naming_image_in_errors(index):
                    detail = _effective_detail(image)
                    data = await image_bytes(image, settings, budget)
                    if is_safetensors(data):
                        return await self._load_embeddings(data, detail, memory)
                    return await self.run(self._measure_picture, data, detail)

        return await all_of(load_one(index, image) for index, image in enumerate(images))

    async def verify(self, images: list[LoadedImage], memory: Reservation) -> None:
        """Decode each picture in full, for a caller that will not have an encoder do so."""
        concurrency = asyncio.Semaphore(IMAGES_AT_ONCE)

        def decode(image: LoadedImage) -> None:
            load_picture(image.image.data, self._settings)

        async def verify_one(index: int, image: LoadedImage) -> None:
            async with concurrency:
                if not image.decoding_bytes:
                    return
                share = await self.pixel_memory.take(image.decoding_bytes, memory)
                with share, naming_image_in_errors(index):
                    await self.run(decode, image)

        await all_of(verify_one(index, image) for index, image in enumerate(images))

    async def _load_embeddings(
        self, data: bytes, detail: "pb.ImageDetail.ValueType", memory: Reservation
    ) -> LoadedImage:
        def read() -> LoadedImage:
            file = read_embedding_file(data, self._family)
            image = pb.Image(data=data, detail=detail)
            kept = file if self._keep_embeddings else None
            return LoadedImage(image, file.expansion, _key(data, detail), embeddings=kept)

        with await self.pixel_memory.take(READING_BYTES_PER_FILE_BYTE * len(data), memory):
            loaded = await self.run(read)
        if loaded.embeddings:
            memory.add_regardless(loaded.embeddings.rows.nbytes)
        return loaded

    def _measure_picture(self, data: bytes, detail: "pb.ImageDetail.ValueType") -> LoadedImage:
        header = read_header(data, self._settings)
        low_detail = detail == pb.IMAGE_DETAIL_LOW
        expansion = self._family.expand(*header.size, low_detail)
        self._check_resized_size(header.size, low_detail)
        return LoadedImage(
            pb.Image(data=data, detail=detail),
            expansion,
            _key(data, detail),
            size=header.size,
            separate_tiles=expansion.tiles if self._family.tiling is Tiling.SEPARATE else 0,
            decoding_bytes=header.decoding_bytes,
        )

    def _check_resized_size(self, size: tuple[int, int], low_detail: bool) -> None:
        limit = self._settings.max_image_pixels
        width, height = self._family.resized_size(*size, low_detail)
        if width * height <= limit:
            return
        # A limit below the size that the model enlarges every image to must not refuse them all.
        largest = self._family.largest_size(limit)
        if width * height > math.prod(self._family.resized_size(*largest, low_detail)):
            raise InvalidRequest(
                f"{self._family.title} would resize its {size[0]} x {size[1]} pixels to "
                f"{width} x {height}, over the limit of {limit} (--max-image-pixels)"
            )


def _effective_detail(image: pb.Image) -> "pb.ImageDetail.ValueType":
    """High detail is the model's own default, so the two share their cache keys."""
    if image.detail not in pb.ImageDetail.values():
        raise InvalidRequest(f"detail {image.detail} is not known")
    return pb.IMAGE_DETAIL_UNSPECIFIED if image.detail == pb.IMAGE_DETAIL_HIGH else image.detail


def _key(data: bytes, detail: "pb.ImageDetail.ValueType") -> str:
    digest = hashlib.sha256(bytes([detail]))
    digest.update(data)
    return digest.hexdigest()
