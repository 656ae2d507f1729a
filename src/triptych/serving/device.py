"""Where and in what type a worker computes, and how large its pools are there."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from triptych.errors import StartupError
from triptych.memory.pool import Pool, RowShapes, row_bytes
from triptych.serving.claims import claim_device
from triptych.serving.settings import EmbeddingPoolSettings, EngineSettings, WorkerSettings
from triptych.serving.watchdog import WatchedThread

Result = TypeVar("Result")

CPU_EMBEDDING_POOL_TOKENS = 32768
CPU_KV_POOL_TOKENS = 20480  # Qwen-VL's largest image takes 16,384
GPU_BATCH_TOKENS = 8192


class Device:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        name = settings.device
        if len(names := name.replace(",", " ").split()) > 1:
            name = claim_device(names, settings.claims_folder.expanduser())
        self.torch = _choose_device(name)
        self.is_gpu = self.torch.type == "cuda"
        default = "bfloat16" if self.is_gpu else "float32"
        self.dtype: torch.dtype = getattr(
            torch, default if settings.dtype == "auto" else settings.dtype
        )
        # cuDNN's default would round a float32 patch convolution to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
        # All arithmetic is on one thread, since each thread that computes gets an OpenMP team.
        self.thread = self.new_thread("model")

    def new_thread(self, name: str) -> WatchedThread:
        return WatchedThread(name, self._enter_thread)

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self.thread.submit(function, *arguments))

    def batch_tokens(self, on_cpu: int) -> int:
        return self._settings.max_batch_tokens or (GPU_BATCH_TOKENS if self.is_gpu else on_cpu)

    def embedding_pool(self, settings: EmbeddingPoolSettings, shapes: RowShapes) -> Pool:
        rows = settings.embedding_pool_tokens or self._default_rows(
            shapes, settings.embedding_memory_fraction, CPU_EMBEDDING_POOL_TOKENS
        )
        return Pool("embeddings", rows, shapes, self.dtype, self.torch)

    def kv_pool(self, settings: EngineSettings, block_shape: tuple[int, ...]) -> Pool:
        blocks = self.kv_blocks(settings, block_shape)
        return Pool("kv", blocks, {"kv": block_shape}, self.dtype, self.torch)

    def kv_blocks(self, settings: EngineSettings, block_shape: tuple[int, ...]) -> int:
        blocks = -(-(settings.kv_pool_tokens or CPU_KV_POOL_TOKENS) // settings.block_size)
        if settings.kv_pool_tokens:
            return blocks
        return self._default_rows({"kv": block_shape}, settings.kv_memory_fraction, blocks)

    def _default_rows(self, shapes: RowShapes, gpu_fraction: float, on_cpu: int) -> int:
        if not self.is_gpu:
            return on_cpu
        budget = gpu_fraction * torch.cuda.get_device_properties(self.torch).total_memory
        return max(1, int(budget // row_bytes(shapes, self.dtype)))

    def _enter_thread(self) -> None:
        if self._settings.threads:
            torch.set_num_threads(self._settings.threads)
        if self.is_gpu:
            torch.cuda.set_device(self.torch)


def _choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index = int(match[1] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(f"--device is {name}, but torch sees {count} GPUs")
    return torch.device("cuda", index)
