"""Cuts images into units.

A unit is what the tower encodes and the cache keeps: one separate tile, or a whole image. The
`ClipCutter` makes those of videos and sounds.
"""

import math
from dataclasses import dataclass

import torch
from cachetools import LRUCache
from PIL.Image import Image
from torch import Tensor

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.expansion import Tiling
from triptych.media.loaded import LoadedImage
from triptych.media.loader import ImageDecoder
from triptych.models.family import Family
from triptych.runner.vision.inputs import (
    Picture,
    TowerInput,
    image_key,
    revised_image_key,
    tile_key,
)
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


def select_units(image: LoadedImage, tiles: list[int], salt: str) -> ImageUnits:
    """The units that `tiles` names, or all of the image's if it is empty."""
    if tiles != sorted(set(tiles)) or max(tiles, default=-1) >= image.separate_tiles:
        raise InvalidRequest(f"tiles must ascend, within its {image.separate_tiles} separate ones")
    return ImageUnits(image, tiles or list(range(image.separate_tiles or 1)), salt)


class Tiler:
    """The encoder's preprocessor, which turns an image into its units' cache keys and inputs.

    It works on the CPU's threads, while the device encodes the batch before. A unit that is in the
    embedding store gets its stored embeddings as its input.
    """

    def __init__(
        self, family: Family, model: pb.ModelIdentity, store: EmbeddingStore | None
    ) -> None:
        self.store_hits = 0
        self._store = store
        self._family = family
        self._model = model
        self._tile_keys: LRUCache[tuple[bytes, int], bytes] = LRUCache(REMEMBERED_IMAGES)

    def known_keys(self, units: ImageUnits) -> list[bytes | None]:
        """The units' keys, where they can be told without decoding the image."""
        if not units.image.separate_tiles:
            return [units.key]
        return [self._tile_keys.get((units.key, index)) for index in units.indices]

    def remember_keys(self, units: ImageUnits, keys: list[bytes]) -> None:
        """Keep the tiles' keys, so that `known_keys` can give them next time."""
        if units.image.separate_tiles:
            self._tile_keys.update(
                {(units.key, at): key for at, key in zip(units.indices, keys, strict=True)}
            )

    def cut(self, units: ImageUnits, decoder: ImageDecoder) -> list[tuple[bytes, TowerInput]]:
        """Each unit's key and input. This decodes images and reads files, so run it on a thread."""
        image = units.image
        if file := image.embeddings:
            if not file.may_come_from(self._model):
                raise InvalidRequest("its embeddings were made with other weights")
            return [(units.key, torch.from_numpy(file.rows))]
        if image.separate_tiles:
            return self._cut_tiles(units, decoder.pixels())
        store_key = self._store_key(units, decoder)
        stored = self.read_store(store_key, units)
        if stored is not None:
            return [(units.key, stored)]
        return [(units.key, self._preprocess_whole(units, decoder.pixels(), store_key))]

    def cutting_bytes(self, units: ImageUnits) -> int:
        """The most memory that an image takes, while it is being cut."""
        image = units.image
        if image.embeddings:
            return 0  # they were counted when they were loaded
        preprocessing = self._family_for(image).preprocessing_bytes(*image.size, image.low_detail)
        return max(image.decoding_bytes, preprocessing)

    def _family_for(self, image: LoadedImage) -> Family:
        return self._family.with_options(image.image.processor_options)

    def _store_key(self, units: ImageUnits, decoder: ImageDecoder) -> bytes:
        """A whole image is stored by its file, whereas a tile's key follows its pixels anyway."""
        revision = decoder.revision() if self._store else 0
        if units.image.is_page and revision == 1:  # no page was stored before that one
            revision = 0
        return revised_image_key(units.key, revision)

    def _preprocess_whole(self, units: ImageUnits, pixels: Image, store_key: bytes) -> Picture:
        family, low_detail = self._family_for(units.image), units.image.low_detail
        try:
            if family.tiling is Tiling.INTERLEAVED:
                tiles = family.split_into_tiles(pixels, low_detail)
                keys = [tile_key(tile, units.salt) for tile in tiles]
            else:
                tiles, keys = [dict(family.preprocess([pixels], low_detail))], []
        except ValueError as error:  # how processors refuse a size
            raise InvalidRequest(f"it cannot be preprocessed: {error}") from None
        return Picture(tiles, keys, pixels.size, store_key)

    def _cut_tiles(self, units: ImageUnits, pixels: Image) -> list[tuple[bytes, TowerInput]]:
        image = units.image
        try:
            tiles = self._family_for(image).split_into_tiles(pixels, image.low_detail)
        except ValueError as error:  # how processors refuse a size
            raise InvalidRequest(f"it cannot be cut into tiles: {error}") from None
        if len(tiles) != image.separate_tiles:
            raise InvalidRequest(f"it has {len(tiles)} tiles where {image.separate_tiles} were due")
        inputs: list[tuple[bytes, TowerInput]] = []
        for index in units.indices:
            # Copied, or one waiting tile would keep all the others in memory.
            tile = {name: tensor.clone() for name, tensor in tiles[index].items()}
            key = tile_key(tile, units.salt)
            stored = self.read_store(key, units)
            inputs.append((key, tile if stored is None else stored))
        return inputs

    def read_store(self, key: bytes, units: ImageUnits) -> Tensor | None:
        width = sum(map(math.prod, self._family.embedding_shapes.values()))
        rows = self._store.read(key, (units.unit_rows, width)) if self._store else None
        self.store_hits += rows is not None
        return rows
