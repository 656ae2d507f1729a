"""Moves numbers to a device and back without waiting for it.

NumPy reads a list faster than torch does. A GPU copies in the background only into pinned memory.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from triptych.models.encoders.pixels import upload


def indices_on(device: torch.device, values: ArrayLike) -> Tensor:
    return array_on(device, np.asarray(values, np.int64))


def values_on(device: torch.device, values: ArrayLike) -> Tensor:
    return array_on(device, np.asarray(values, np.float32))


def array_on(device: torch.device, array: NDArray[np.generic]) -> Tensor:
    return upload(torch.from_numpy(array), device)


class HostCopy:
    """Tensors on their way from a device to the host, behind all the work queued before them."""

    def __init__(self, *tensors: Tensor) -> None:
        # With this flag, torch copies from a GPU into pinned memory.
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrived = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[Tensor]:
        """Wait for the copies, and for no work that was queued after them."""
        if self._arrived:
            self._arrived.synchronize()
        return self._tensors
