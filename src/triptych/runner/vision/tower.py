"""Runs the vision tower and projector over a batch of units."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from triptych.errors import InvalidRequest, TriptychError
from triptych.media.expansion import Tiling
from triptych.memory.pool import Pool
from triptych.models.family import Family, Tile
from triptych.runner.vision.inputs import Picture, TowerInput, tile_key

# Hears of newly encoded embeddings, in host memory, and their cache key.
SaveEmbeddings = Callable[[bytes, Tensor], None]


class VisionTower:
    """Call it on the device's thread only."""

    def __init__(self, model: Any, family: Family, pool: Pool, save: SaveEmbeddings | None) -> None:
        self.seconds = 0.0
        self._save = save
        self.tiles_encoded = 0
        self._model = model
        self._family = family
        self._pool = pool
        # Interleaved tiles never travel, so they are kept in host memory and not in the pool.
        self._tiles: LRUCache[bytes, Tensor] = LRUCache(pool.rows.nbytes, lambda rows: rows.nbytes)

    def check_device(self) -> None:
        """After some errors a GPU fails every call. Raising then ends the worker."""
        self._pool.synchronize()

    def forget(self) -> None:
        self._tiles.clear()

    @torch.inference_mode()
    def encode(self, inputs: list[TowerInput], rooms: list[list[int]], keys: list[bytes]) -> None:
        """Write each unit's embeddings into its rows. All must be of one `kind_of`."""
        pool, started = self._pool.rows, time.perf_counter()
        for room, embeddings in zip(rooms, self._embed(inputs), strict=True):
            if len(embeddings) != len(room):
                raise TriptychError(
                    f"the vision tower gave {len(embeddings)} rows where the processor counts "
                    f"{len(room)}"
                )
            pool[room] = embeddings
        self._pool.synchronize()
        self.seconds += time.perf_counter() - started
        if self._save and not isinstance(inputs[0], Tensor):
            for key, room in zip(keys, rooms, strict=True):
                self._save(key, pool[room].cpu())

    def _embed(self, inputs: list[Any]) -> Sequence[Tensor]:
        if isinstance(inputs[0], dict):
            return self._embed_tiles(inputs)
        if not isinstance(inputs[0], Picture):
            return [self._checked(values) for values in inputs]
        if self._family.tiling is Tiling.INTERLEAVED:
            return self._embed_interleaved(inputs)
        pool = self._pool.rows
        batch = self._family.preprocess([each.pixels for each in inputs], inputs[0].low_detail)
        outputs = self._family.embed(self._model, batch.to(pool.device, pool.dtype))
        self.tiles_encoded += len(inputs)
        return [torch.cat(features, dim=1) for features in outputs]

    def _embed_tiles(self, tiles: list[Tile]) -> Sequence[Tensor]:
        stacked = {
            name: self._move(torch.stack([each[name] for each in tiles])) for name in tiles[0]
        }
        outputs = self._family.embed_tiles(self._model, stacked)
        self.tiles_encoded += len(tiles)
        return outputs

    def _embed_interleaved(self, pictures: list[Picture]) -> list[Tensor]:
        found: dict[bytes, Tensor] = {}
        missing: dict[bytes, Tile] = {}
        layouts = []
        for picture in pictures:
            tiles = self._family.cut(picture.pixels, picture.low_detail)
            layouts.append(keys := [tile_key(tile, picture.salt) for tile in tiles])
            for key, tile in zip(keys, tiles, strict=True):
                if key in self._tiles:
                    found[key] = self._move(self._tiles[key])
                else:
                    missing[key] = tile
        if missing:
            for key, rows in zip(missing, self._embed_tiles(list(missing.values())), strict=True):
                found[key], self._tiles[key] = rows, rows.to("cpu", copy=True)
        return [
            self._family.interleave(
                self._model, torch.stack([found[key] for key in keys]), picture.pixels.size
            )
            for picture, keys in zip(pictures, layouts, strict=True)
        ]

    def _checked(self, values: Tensor) -> Tensor:
        if not (values := self._move(values)).isfinite().all():
            raise InvalidRequest(f"an image's embeddings are too large for {values.dtype}")
        return values

    def _move(self, tensor: Tensor) -> Tensor:
        pool = self._pool.rows
        return tensor.to(pool.device, pool.dtype if tensor.is_floating_point() else None)


def kind_of(unit: TowerInput | None) -> object:
    """Units of one kind can share a batch."""
    return unit.low_detail if isinstance(unit, Picture) else type(unit)
