"""A unit is what the tower encodes and the cache keeps: one separate tile, or a whole image."""

import math
from dataclasses import dataclass

import torch
from cachetools import LRUCache
from torch import Tensor

from triptych.errors import InvalidRequest
from triptych.media.loader import LoadedImage
from triptych.media.pictures import load_picture
from triptych.models.family import Family
from triptych.runner.vision.inputs import Picture, TowerInput, image_key, tile_key
from triptych.settings import Limits
from triptych_encoder.store import EmbeddingStore

REMEMBERED_IMAGES = 10_000


@dataclass(frozen=True)
class ImageUnits:
    """The units of one image that a request wants."""

    image: LoadedImage
    indices: list[int]
    salt: str

    @property
    def unit_rows(self) -> int:
        return self.image.expansion.rows // (self.image.separate_tiles or 1)

    @property
    def rows(self) -> int:
        return self.unit_rows * len(self.indices)

    @property
    def key(self) -> bytes:
        return image_key(self.image.key, self.salt)


def select(image: LoadedImage, tiles: list[int], salt: str) -> ImageUnits:
    if tiles != sorted(set(tiles)) or max(tiles, default=-1) >= image.separate_tiles:
        raise InvalidRequest(f"tiles must ascend, within its {image.separate_tiles} separate ones")
    return ImageUnits(image, tiles or list(range(image.separate_tiles or 1)), salt)


class Tiler:
    def __init__(
        self, family: Family, limits: Limits, weights_digest: str, store: EmbeddingStore | None
    ) -> None:
        self.store_hits = 0
        self._store = store
        self._family = family
        self._limits = limits
        self._weights_digest = weights_digest
        self._tile_keys: LRUCache[tuple[bytes, int], bytes] = LRUCache(REMEMBERED_IMAGES)

    def known_keys(self, part: ImageUnits) -> list[bytes | None]:
        """The units' keys, where they can be told without decoding the image."""
        if not part.image.separate_tiles:
            return [part.key]
        return [self._tile_keys.get((part.key, index)) for index in part.indices]

    def note(self, part: ImageUnits, keys: list[bytes]) -> None:
        if part.image.separate_tiles:
            self._tile_keys.update(
                {(part.key, at): key for at, key in zip(part.indices, keys, strict=True)}
            )

    def cut(self, part: ImageUnits) -> list[tuple[bytes, TowerInput]]:
        """Each unit's key and input. Blocks."""
        image = part.image
        if file := image.embeddings:
            if file.weights_digest not in (None, self._weights_digest):
                raise InvalidRequest("its embeddings were made with other weights")
            return [(part.key, torch.from_numpy(file.rows))]
        if not image.separate_tiles and (stored := self._stored(part.key, part)) is not None:
            return [(part.key, stored)]
        pixels = load_picture(image.image.data, self._limits)
        if not image.separate_tiles:
            return [(part.key, Picture(pixels, image.low_detail, part.salt))]
        try:
            tiles = self._family.cut(pixels, image.low_detail)
        except ValueError as error:  # how processors refuse a size
            raise InvalidRequest(f"it cannot be cut into tiles: {error}") from None
        if len(tiles) != image.separate_tiles:
            raise InvalidRequest(f"it has {len(tiles)} tiles where {image.separate_tiles} were due")
        # Copied, or one waiting tile would keep all the others in memory.
        own = [{name: each.clone() for name, each in tiles[at].items()} for at in part.indices]
        units: list[tuple[bytes, TowerInput]] = []
        for tile in own:
            stored = self._stored(key := tile_key(tile, part.salt), part)
            units.append((key, tile if stored is None else stored))
        return units

    def _stored(self, key: bytes, part: ImageUnits) -> Tensor | None:
        width = sum(map(math.prod, self._family.embedding_shapes.values()))
        rows = self._store.read(key, (part.unit_rows, width)) if self._store else None
        self.store_hits += rows is not None
        return rows
