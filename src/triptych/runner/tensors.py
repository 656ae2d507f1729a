"""Sends numbers to a device without waiting for it. NumPy reads a list faster than torch does."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def indices_on(device: torch.device, values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.int64)).to(device, non_blocking=True)


def values_on(device: torch.device, values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.float32)).to(device, non_blocking=True)
