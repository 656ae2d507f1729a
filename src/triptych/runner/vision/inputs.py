"""What the vision tower takes, and the keys under which its outputs are cached."""

import hashlib
from dataclasses import dataclass

from torch import Tensor

from triptych.models.family import Tile


@dataclass(frozen=True)
class Picture:
    """A preprocessed image whose embeddings are made, and cached, as a whole."""

    tiles: list[Tile]  # its interleaved tiles, or else the processor's one output for it
    tile_keys: list[bytes]  # the cache keys of interleaved tiles
    size: tuple[int, int]
    store_key: bytes  # where the embedding store keeps its embeddings


@dataclass(frozen=True)
class Sound:
    """A sound's features, which go to the audio tower."""

    features: Tile


TowerInput = Picture | Sound | Tile | Tensor  # the last is embeddings, from a file


def image_key(content_key: str, salt: str) -> bytes:
    """The cache key of a whole image, from the hash of its file and its detail."""
    return _salted(salt, f"image {content_key}".encode()).digest()


def frames_key(frames: str, salt: str) -> bytes:
    """The cache key of a group of a video's frames, from all that their pixels depend on."""
    return _salted(salt, f"frames {frames}".encode()).digest()


def revised_image_key(key: bytes, revision: int) -> bytes:
    """The store's key for an image, clear of the embeddings of its earlier, wrong readings."""
    for _ in range(revision):
        key = hashlib.sha256(b"corrected " + key).digest()
    return key


def tile_key(tile: Tile, salt: str) -> bytes:
    """The cache key of a tile, from what the tower would read.

    Equal tiles therefore share a key, whatever pictures they come from.
    """
    digest = _salted(salt, b"tile")
    for name, tensor in sorted(tile.items()):
        digest.update(f"{name} {tensor.shape} {tensor.dtype}".encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.digest()


def _salted(salt: str, content: bytes) -> "hashlib._Hash":
    return hashlib.sha256(hashlib.sha256(salt.encode()).digest() + content)
