"""Runs the vision tower and projector over a batch of pictures."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from triptych.errors import InvalidRequest, TriptychError
from triptych.memory.pool import Pool
from triptych.models.family import Family


@dataclass(frozen=True)
class Picture:
    pixels: Image
    low_detail: bool
    tiles: int
    rows: list[int]  # where its embeddings go


@dataclass(frozen=True)
class Precomputed:
    values: NDArray[np.float32]
    rows: list[int]


class Tower:
    def __init__(self, model: Any, family: Family, pool: Pool) -> None:
        self._model = model
        self._family = family
        self._pool = pool

    def check_device(self) -> None:
        """After some errors a GPU fails every call. Raising then ends the worker."""
        self._pool.synchronize()

    def store(self, embeddings: Precomputed) -> None:
        pool = self._pool.rows
        values = torch.from_numpy(embeddings.values).to(pool.device, pool.dtype)
        if not values.isfinite().all():
            raise InvalidRequest(f"an image's embeddings are too large for {pool.dtype}")
        pool[embeddings.rows] = values
        self._pool.synchronize()

    @torch.inference_mode()
    def encode(self, pictures: list[Picture]) -> None:
        """Write each picture's embeddings into its rows. All must have the same detail."""
        pool, low_detail = self._pool.rows, pictures[0].low_detail
        inputs = self._family.preprocess([picture.pixels for picture in pictures], low_detail)
        outputs = self._family.embed(self._model, inputs.to(pool.device, pool.dtype), low_detail)
        for picture, features in zip(pictures, outputs, strict=True):
            embeddings = torch.cat(features, dim=1)
            if len(embeddings) != len(picture.rows):
                raise TriptychError(
                    f"the vision tower gave {len(embeddings)} rows where the processor counts "
                    f"{len(picture.rows)}"
                )
            pool[picture.rows] = embeddings
        self._pool.synchronize()
