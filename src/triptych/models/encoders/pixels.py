"""Pixels stay bytes, a quarter the size of floats, until they are on the tower's device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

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
    mean_and_std: Tensor | None  # [2, channels, 1]

    @classmethod
    def of(cls, processor: Any) -> Self:
        import torch

        scale = processor.rescale_factor if processor.do_rescale else 1.0
        if not processor.do_normalize:
            return cls(scale, None)
        values = (
            torch.tensor(each).expand(3) for each in (processor.image_mean, processor.image_std)
        )
        return cls(1.0, torch.stack([each * (1.0 / scale) for each in values])[..., None])

    def __call__(self, by_channel: Tensor) -> Tensor:
        """Turn `[any, channels, any]` into float32."""
        values = by_channel * self.scale
        if self.mean_and_std is None:
            return values
        mean, std = upload(self.mean_and_std, values.device)
        return values.sub_(mean).div_(std)
