"""Runs the vision tower and projector over a batch of pictures or tiles, or the audio tower."""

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
from triptych.runner.vision.inputs import Picture, Sound, TowerInput

# Is called with the cache key of newly encoded embeddings, and a copy of them in host memory.
SaveEmbeddings = Callable[[bytes, Tensor], None]


class VisionTower:
    """The vision half of a model, which writes embeddings into the embedding pool.

    Call it on the device's thread only.
    """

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
        """Raise if the GPU fails every call, as it does after some errors. That ends the worker."""
        self._pool.synchronize()

    def forget(self) -> None:
        self._tiles.clear()

    @torch.inference_mode()
    def encode(
        self, inputs: list[TowerInput], destinations: list[list[int]], keys: list[bytes | None]
    ) -> None:
        """Write each input's embeddings into its destination, a list of embedding rows.

        All the inputs must be of one type. One without a key is not saved.
        """
        pool = self._pool.rows
        started = time.perf_counter()
        for destination, embeddings in zip(destinations, self._embed(inputs), strict=True):
            if len(embeddings) != len(destination):
                raise TriptychError(
                    f"the vision tower gave {len(embeddings)} rows where the processor counts "
                    f"{len(destination)}"
                )
            pool[destination] = embeddings
        self._pool.synchronize()
        self.seconds += time.perf_counter() - started
        if self._save and not isinstance(inputs[0], Tensor):
            for unit, key, destination in zip(inputs, keys, destinations, strict=True):
                if key:
                    store_key = unit.store_key if isinstance(unit, Picture) else key
                    self._save(store_key, pool[destination].cpu())

    @torch.inference_mode()
    def rehearse(self, unit: TowerInput) -> None:
        """Encode an input and drop its embeddings, which need no room in the pool."""
        self._embed([unit])
        self._pool.synchronize()

    def _embed(self, inputs: list[Any]) -> Sequence[Tensor]:
        if isinstance(inputs[0], dict):
            return self._embed_tiles(inputs)
        if isinstance(inputs[0], Sound):
            return list(map(self._embed_sound, inputs))
        if not isinstance(inputs[0], Picture):
            return [self._move_and_check(values) for values in inputs]
        if self._family.tiling is Tiling.INTERLEAVED:
            return self._embed_interleaved(inputs)
        return self._embed_whole(inputs)

    def _embed_whole(self, pictures: list[Picture]) -> list[Tensor]:
        inputs = [picture.tiles[0] for picture in pictures]
        batch = {name: torch.cat([self._move(each[name]) for each in inputs]) for name in inputs[0]}
        outputs = self._family.embed(self._model, batch)
        self.tiles_encoded += len(pictures)
        return [torch.cat(features, dim=1) for features in outputs]

    def _embed_sound(self, sound: Sound) -> Tensor:
        features = {name: self._move(tensor) for name, tensor in sound.features.items()}
        rows = self._family.audio.embed(self._model, features)
        self.tiles_encoded += 1
        return rows

    def _embed_tiles(self, tiles: list[Tile]) -> Sequence[Tensor]:
        stacked = {
            name: self._move(torch.stack([each[name] for each in tiles])) for name in tiles[0]
        }
        outputs = self._family.embed_tiles(self._model, stacked)
        self.tiles_encoded += len(tiles)
        return outputs

    def _embed_interleaved(self, pictures: list[Picture]) -> list[Tensor]:
        """Encode the tiles that are not cached, then put each picture together from its tiles."""
        found: dict[bytes, Tensor] = {}
        missing: dict[bytes, Tile] = {}
        for picture in pictures:
            for key, tile in zip(picture.tile_keys, picture.tiles, strict=True):
                if key in self._tiles:
                    found[key] = self._move(self._tiles[key])
                else:
                    missing[key] = tile
        if missing:
            encoded = self._embed_tiles(list(missing.values()))
            for key, embeddings in zip(missing, encoded, strict=True):
                found[key] = embeddings
                self._tiles[key] = embeddings.to("cpu", copy=True)
        outputs = []
        for picture in pictures:
            stacked = torch.stack([found[key] for key in picture.tile_keys])
            outputs.append(self._family.interleave(self._model, stacked, picture.size))
        return outputs

    def _move_and_check(self, values: Tensor) -> Tensor:
        values = self._move(values)
        if not values.isfinite().all():
            raise InvalidRequest(f"an image's embeddings are too large for {values.dtype}")
        return values

    def _move(self, tensor: Tensor) -> Tensor:
        pool = self._pool.rows
        return tensor.to(pool.device, pool.dtype if tensor.is_floating_point() else None)
