"""Runs a model's tower and projector over a batch of units."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from cachetools import LRUCache
from torch import Tensor

from triptych.errors import InvalidRequest, TriptychError
from triptych.memory.pool import Pool
from triptych.models.encoders.encoder import Encoder, Tile, Tiling
from triptych.models.encoders.image import ImageEncoder
from triptych.models.encoders.pixels import PIXELS, upload
from triptych.models.weights.lora import LoraAdapter
from triptych.multimodal.item import Pixels, TowerInput
from triptych.runner.adapters import adapted_encoders
from triptych.runner.tensors import indices_on

# Is called with the cache key of newly encoded embeddings, and a copy of them in host memory.
SaveEmbeddings = Callable[[bytes, Tensor], None]


class VisionTower:
    """A model's encoder, which writes embeddings into the embedding pool.

    Call it on the device's thread only.
    """

    def __init__(self, model: Any, pool: Pool, save: SaveEmbeddings | None) -> None:
        self.seconds = 0.0
        self._save = save
        self.tiles_encoded = 0
        self.model = model
        self._pool = pool
        # Interleaved tiles never travel, so they are kept in host memory and not in the pool.
        self._tiles: LRUCache[bytes, Tensor] = LRUCache(pool.rows.nbytes, lambda rows: rows.nbytes)

    @property
    def _dtype(self) -> torch.dtype:
        """A CPU's fast path may compute in a wider type than the pool's."""
        dtype: torch.dtype = next(self.model.parameters()).dtype
        return dtype

    def check_device(self) -> None:
        """Raise if the GPU fails every call, as it does after some errors. That ends the worker."""
        self._pool.synchronize()

    def forget(self) -> None:
        self._tiles.clear()

    @torch.inference_mode()
    def encode(
        self,
        inputs: list[TowerInput],
        destinations: list[list[int]],
        adapter: LoraAdapter | None = None,
    ) -> None:
        """Write each input's embeddings into its destination, a list of embedding rows.

        All the inputs must be for one encoder, or all be embeddings already.
        """
        pool = self._pool.rows
        started = time.perf_counter()
        with adapted_encoders(self.model, adapter) if adapter else nullcontext():
            outputs = self._embed(inputs)
        for destination, embeddings in zip(destinations, outputs, strict=True):
            if len(embeddings) != len(destination):
                raise TriptychError(
                    f"the vision tower gave {len(embeddings)} rows where the processor counts "
                    f"{len(destination)}"
                )
            pool.index_copy_(0, indices_on(pool.device, destination), embeddings.to(pool.dtype))
        self._pool.synchronize()
        self.seconds += time.perf_counter() - started
        for unit, destination in zip(inputs, destinations, strict=True):
            if self._save and isinstance(unit, Pixels) and unit.store_key:
                self._save(unit.store_key, pool[destination].cpu())

    @torch.inference_mode()
    def rehearse(self, unit: TowerInput) -> None:
        """Encode an input and drop its embeddings, which need no room in the pool."""
        self._embed([unit])
        self._pool.synchronize()

    def _embed(self, inputs: list[Any]) -> Sequence[Tensor]:
        if not isinstance(inputs[0], Pixels):
            return [self._move_and_check(torch.as_tensor(values)) for values in inputs]
        encoder = inputs[0].encoder
        if encoder.tiling is Tiling.INTERLEAVED:
            return self._embed_interleaved(encoder, inputs)
        return self.run_tiles(inputs)

    def run_tiles(self, inputs: list[Pixels]) -> Sequence[Tensor]:
        """Queue the tower's work on each input's first tile, and wait for none of it."""
        encoder = inputs[0].encoder
        embed = self._embed_whole if encoder.tiling is Tiling.NONE else self._embed_tiles
        return embed(encoder, [self._on_device(unit.tiles[0], unit) for unit in inputs])

    def _embed_whole(self, encoder: Encoder, tiles: list[Tile]) -> Sequence[Tensor]:
        batch = {name: torch.cat([each[name] for each in tiles]) for name in tiles[0]}
        outputs = encoder.embed(self.model, batch)
        self.tiles_encoded += len(tiles)
        return [torch.cat(features, dim=1) for features in outputs]

    def _embed_tiles(self, encoder: Encoder, tiles: list[Tile]) -> Sequence[Tensor]:
        stacked = {PIXELS: torch.stack([each[PIXELS] for each in tiles])}
        outputs = encoder.embed_tiles(self.model, stacked)
        self.tiles_encoded += len(tiles)
        return outputs

    def _embed_interleaved(self, encoder: Encoder, images: list[Pixels]) -> list[Tensor]:
        """Encode the tiles that are not cached, then put each image together from its tiles."""
        found: dict[bytes, Tensor] = {}
        missing: dict[bytes, Tile] = {}
        for image in images:
            for key, tile in zip(image.tile_keys, image.tiles, strict=True):
                if key in self._tiles:
                    found[key] = self._move(self._tiles[key])
                else:
                    missing[key] = self._on_device(tile, image)
        if missing:
            encoded = self._embed_tiles(encoder, list(missing.values()))
            found |= zip(missing, encoded, strict=True)
        outputs = []
        for image in images:
            stacked = torch.stack([found[key] for key in image.tile_keys])
            outputs.append(encoder.interleave(self.model, stacked, image.size))
        for key in missing:  # last, since each copy waits for the device
            self._tiles[key] = found[key].to("cpu", copy=True)
        return outputs

    def _on_device(self, tile: Tile, unit: Pixels) -> Tile:
        """As `Encoder.embed` wants it."""
        if not unit.normalisation:
            return {
                name: self._move(each) if each.is_floating_point() else each
                for name, each in tile.items()
            }
        pool, encoder = self._pool.rows, cast(ImageEncoder, unit.encoder)
        floats = encoder.normalised(upload(tile[PIXELS], pool.device), unit.normalisation)
        return tile | {PIXELS: floats.to(self._dtype)}

    def _move_and_check(self, values: Tensor) -> Tensor:
        values = upload(values, self._pool.rows.device).to(self._pool.rows.dtype)
        if not values.isfinite().all():
            raise InvalidRequest(f"an image's embeddings are too large for {values.dtype}")
        return values

    def _move(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self._pool.rows.device).to(self._dtype)
