"""One tensor, allocated once, whose rows are lent out."""

import math
import mmap
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch.utils.dlpack import from_dlpack

from triptych.errors import StartupError
from triptych.memory.allocator import Allocator

RowShapes = Mapping[str, tuple[int, ...]]


def row_bytes(row_shapes: RowShapes, dtype: torch.dtype) -> int:
    return sum(map(math.prod, row_shapes.values())) * dtype.itemsize


class Pool:
    """One preallocated tensor, with the allocator that lends out its rows.

    A row is a block in the KV pool, and one image token's embedding in the embedding pool. `rows`
    is `[capacity, width]`, and each row holds the tensors that `row_shapes` names, one after
    another.

    NIXL cannot cancel a write, and freeing memory under one crashes, so a pool lives as long as its
    process.
    """

    def __init__(
        self,
        name: str,
        capacity: int,
        row_shapes: RowShapes,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.name = name
        self.row_shapes = row_shapes
        self.row_bytes = row_bytes(row_shapes, dtype)
        self.allocator = Allocator(capacity)
        memory = _allocate(name, capacity * self.row_bytes, device)
        self.rows = memory.view(dtype).view(capacity, -1)

    def address_of(self, row: int) -> int:
        return self.rows.data_ptr() + row * self.row_bytes

    def synchronize(self) -> None:
        """Wait for queued GPU work on the rows, which NIXL knows nothing of."""
        if self.rows.is_cuda:
            torch.cuda.synchronize(self.rows.device)


def _allocate(name: str, size_bytes: int, device: torch.device) -> torch.Tensor:
    try:
        if device.type == "cuda":
            return _allocate_with_cupy(size_bytes, device)
        return _allocate_on_host(size_bytes)
    except (MemoryError, OSError, OverflowError, RuntimeError) as error:
        raise StartupError(
            f"the {name} pool's {size_bytes / 2**30:.1f} GiB do not fit on {device}; lower "
            f"--kv-memory-fraction, --embedding-memory-fraction or the pool's tokens: {error}"
        ) from error


def _allocate_on_host(size_bytes: int) -> torch.Tensor:
    """Allocate in huge pages, which another process copies into much faster."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _allocate_with_cupy(size_bytes: int, device: torch.device) -> torch.Tensor:
    """Allocate by one plain cudaMalloc, as CUDA IPC cannot export torch's expandable segments."""
    try:
        import cupy
    except ImportError:
        major_version = (torch.version.cuda or "13").split(".")[0]
        raise StartupError(
            f'GPU pools need CuPy: pip install ".[cuda{major_version}]", or pass --device cpu'
        ) from None
    # Not by `with`, whose end would switch to GPU 0, and so open a context there.
    cupy.cuda.Device(device.index).use()
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(size_bytes), 0)
    return from_dlpack(cupy.ndarray((size_bytes,), cupy.uint8, memory))
