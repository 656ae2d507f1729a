"""The one way that the gateway and the encoders take in a request's images."""

import asyncio
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from cachetools import LRUCache, cached

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.media.embedding_files import EmbeddingFile, is_safetensors, read_embedding_file
from triptych.media.expansion import Expansion, ImageExpander, Tiling
from triptych.media.pictures import load_picture, upright_size
from triptych.media.sources import image_bytes, naming_image_in_errors
from triptych.rpc.tasks import all_of
from triptych.settings import MediaSettings

Result = TypeVar("Result")

IMAGES_AT_ONCE = 8  # of one request
REMEMBERED_SIZES = 10_000


@dataclass(frozen=True)
class LoadedImage:
    """One image of a request: its bytes, its cache key, and the tokens that stand for it."""

    image: pb.Image  # as bytes, whatever it came as
    expansion: Expansion
    key: str  # covers all that changes the embeddings of a given model
    size: tuple[int, int] = (0, 0)
    separate_tiles: int = 0  # how many it has, if each can be encoded and placed by itself
    embeddings: EmbeddingFile | None = None

    @property
    def low_detail(self) -> bool:
        return self.image.detail == pb.IMAGE_DETAIL_LOW


class ImageLoader:
    """The reader of a request's images, which fetches, measures and hashes them within limits.

    With `verify`, each picture is decoded in full, so a damaged one never waits in a queue.
    """

    def __init__(self, family: ImageExpander, settings: MediaSettings, verify: bool) -> None:
        folder = settings.allowed_media_path
        if folder and not folder.expanduser().is_dir():
            raise StartupError(f"--allowed-media-path {folder} is not a folder")
        self._family = family
        self._settings = settings
        self._verify = verify
        # Their number bounds the pixels in memory, and text never queues for them.
        self._threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "images")
        # A conversation sends its pictures again with every turn. Tenants share no timing.
        self._size_of = cached(
            LRUCache(REMEMBERED_SIZES),
            key=lambda data, key, salt: (key, salt),
            lock=threading.Lock(),
        )(self._read_size)

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function on the threads that are kept for image work."""
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    async def load(
        self, images: Sequence[pb.Image], count_bytes: Callable[[int], None], salt: str = ""
    ) -> list[LoadedImage]:
        """Load a request's images, several at a time, and return them in order.

        `count_bytes` is given each image's size before it is decoded, and may raise to refuse it.
        """
        settings = self._settings
        if len(images) > settings.max_images:
            raise InvalidRequest(
                f"the request has {len(images)} images, over the limit of {settings.max_images} "
                "(--max-images)"
            )
        concurrency = asyncio.Semaphore(IMAGES_AT_ONCE)
        total_bytes = 0

        async def load_one(index: int, image: pb.Image) -> LoadedImage:
            nonlocal total_bytes
            async with concurrency:
                with naming_image_in_errors(index):
                    data = await image_bytes(image, settings)
                    total_bytes += len(data)
                    if total_bytes > settings.max_request_bytes:
                        raise InvalidRequest(
                            f"with it the images are over the limit of "
                            f"{settings.max_request_bytes} bytes (--max-request-bytes)"
                        )
                    count_bytes(len(data))
                    return await self.run(self._measure, data, image.detail, salt)

        return await all_of(load_one(index, image) for index, image in enumerate(images))

    def _measure(self, data: bytes, detail: "pb.ImageDetail.ValueType", salt: str) -> LoadedImage:
        if detail not in pb.ImageDetail.values():
            raise InvalidRequest(f"detail {detail} is not known")
        image = pb.Image(data=data, detail=detail)
        digest = hashlib.sha256(bytes([detail]))
        digest.update(data)
        key = digest.hexdigest()
        if is_safetensors(data):
            embeddings = read_embedding_file(data, self._family)
            return LoadedImage(image, embeddings.expansion, key, embeddings=embeddings)
        salt_digest = hashlib.sha256(salt.encode()).digest()
        size = self._size_of(data, key, salt_digest)
        expansion = self._family.expand(*size, detail == pb.IMAGE_DETAIL_LOW)
        tiles = expansion.tiles if self._family.tiling is Tiling.SEPARATE else 0
        return LoadedImage(image, expansion, key, size, tiles)

    def _read_size(self, data: bytes, key: str, salt: bytes) -> tuple[int, int]:
        """Return a picture's upright size. `key` and `salt` only index the cache of sizes."""
        limits = self._settings
        return load_picture(data, limits).size if self._verify else upright_size(data, limits)
