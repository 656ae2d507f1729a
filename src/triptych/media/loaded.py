"""An image that has been fetched and measured, but not yet decoded."""

import hashlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from triptych import v1 as pb
from triptych.media.embedding_files import EmbeddingFile, is_safetensors
from triptych.media.expansion import Expansion, SampledVideo
from triptych.media.readers.frame_clock import FrameClock
from triptych.media.sources import naming_in_errors
from triptych.protocol.names import modality_name


@dataclass(frozen=True)
class LoadedFrames:
    """Which frames of a video file are to be decoded."""

    video: SampledVideo
    clock: FrameClock
    key: str  # covers all that changes a frame's pixels, but which frame it is


@dataclass(frozen=True)
class LoadedImage:
    """One image or page of a request: its file, its cache key, and the tokens that stand for it.

    From here to prefill a video or a sound is an image too. A video's tiles are its frame groups.
    """

    image: pb.Image  # how to read the file; it has no source
    expansion: Expansion
    key: str  # covers all that changes the embeddings of a given model
    file: bytes = b""  # the pages of a document share it
    attachment: int = 0  # the place of its file among the request's
    size: tuple[int, int] = (0, 0)  # as it is decoded
    reduction: int = 1  # how many times smaller that is than its file
    separate_tiles: int = 0  # how many it has, if each can be encoded and placed by itself
    embeddings: EmbeddingFile | None = None
    decoding_bytes: int = 0  # the most memory that decoding the picture takes
    frames: LoadedFrames | None = None
    samples: range | None = None  # of the file's audio
    no_store: bool = False

    @property
    def is_clip(self) -> bool:
        """Whether its file is a video or a sound, and not the embeddings of one."""
        return bool(self.image.modality) and not is_safetensors(self.file)

    @property
    def low_detail(self) -> bool:
        return self.image.detail == pb.IMAGE_DETAIL_LOW

    @property
    def is_page(self) -> bool:
        return self.image.HasField("page") and not self.image.modality

    def named_in_errors(self) -> AbstractContextManager[None]:
        if self.is_page:
            return naming_in_errors(
                f"document {self.attachment + 1}, page {self.image.page.number}"
            )
        return naming_in_errors(f"{modality_name(self.image.modality)} {self.attachment + 1}")


def add_images(request: pb.EncodeRequest, images: Iterable[LoadedImage]) -> None:
    """Put images in a request to an encoder, with a document's file once for all its pages."""
    file_indices: dict[int, int] = {}  # by attachment
    for loaded in images:
        image = request.images.add()
        image.CopyFrom(loaded.image)
        image.no_store = loaded.no_store
        request.image_indices.append(loaded.attachment)
        if loaded.attachment not in file_indices:
            file_indices[loaded.attachment] = len(request.files)
            request.files.append(loaded.file)
        image.file_index = file_indices[loaded.attachment]


class CacheKeys:
    """The cache keys of one file's images, for which the file is hashed once and not each page."""

    def __init__(self, file: bytes) -> None:
        self._file = file
        self._by_detail: dict[int, str] = {}

    def of(self, image: pb.Image) -> str:
        """The key for a message that says how to read the file, and has no source."""
        if image.detail not in self._by_detail:
            digest = hashlib.sha256(bytes([image.detail]))
            digest.update(self._file)
            self._by_detail[image.detail] = digest.hexdigest()
        key = self._by_detail[image.detail]
        if is_plain(image):  # embedding stores hold these keys, so they must never change
            return key
        reading = image.SerializeToString(deterministic=True)
        return hashlib.sha256(b"\xff" + key.encode() + reading).hexdigest()  # no detail is 255


def is_plain(image: pb.Image) -> bool:
    """Whether it is one whole picture at the processor's defaults."""
    return not (image.HasField("page") or image.HasField("processor_options") or image.modality)
