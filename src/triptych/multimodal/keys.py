"""The keys under which embeddings are cached. Users' stores hold them, so none may change."""

import hashlib

from triptych import v1 as pb
from triptych.models.encoders.encoder import Tile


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
        if not (image.HasField("page") or image.HasField("processor_options") or image.modality):
            return key
        reading = image.SerializeToString(deterministic=True)
        return hashlib.sha256(b"\xff" + key.encode() + reading).hexdigest()  # no detail is 255


def image_key(content_key: str, scope: bytes) -> bytes:
    """The cache key of a whole image, from the hash of its file and its detail."""
    return _scoped(scope, f"image {content_key}".encode()).digest()


def frames_key(frames: str, scope: bytes) -> bytes:
    """The cache key of a group of a video's frames, from all that their pixels depend on."""
    return _scoped(scope, f"frames {frames}".encode()).digest()


def revised_image_key(key: bytes, revision: int) -> bytes:
    """The store's key for an image, clear of the embeddings of its earlier, wrong readings."""
    for _ in range(revision):
        key = hashlib.sha256(b"corrected " + key).digest()
    return key


def tile_key(tile: Tile, scope: bytes) -> bytes:
    """The cache key of a tile, from what the tower would read.

    Equal tiles therefore share a key, whatever images they come from.
    """
    digest = _scoped(scope, b"tile")
    for name, tensor in sorted(tile.items()):
        digest.update(f"{name} {tensor.shape} {tensor.dtype}".encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.digest()


def _scoped(scope: bytes, content: bytes) -> "hashlib._Hash":
    return hashlib.sha256(hashlib.sha256(scope).digest() + content)
