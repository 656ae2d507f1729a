"""Pixels stay bytes, a quarter the size of floats, until they are on the tower's device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor

PIXELS = "pixel_values"  # their name in a tile
AS_BYTES = {"do_rescale": False, "do_normalize": False}  # for an HF processor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A GPU copies in the background only from pinned memory."""
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


@dataclass(frozen=True)
class Normalisation:
    """What an HF processor would have done to the bytes. Tiles' keys need it to the last bit."""

    scale: float
    mean_and_std: tuple[list[float], list[float]] | None  # by channel

    @classmethod
    def of(cls, processor: Any) -> Self:
        scale = processor.rescale_factor if processor.do_rescale else 1.0
        if not processor.do_normalize:
            return cls(scale, None)
        mean, std = (
            np.broadcast_to(each, 3).tolist()
            for each in (processor.image_mean, processor.image_std)
        )
        return cls(scale, (mean, std))

    def __call__(self, by_channel: Tensor) -> Tensor:
        """Turn `[any, channels, any]` into float32."""
        if self.mean_and_std is None:
            return by_channel * self.scale
        values = by_channel.float()
        unscaled = values.new_tensor(self.mean_and_std, device="cpu") * (1.0 / self.scale)
        mean, std = upload(unscaled, values.device)[..., None]
        return values.sub(mean).div_(std)
