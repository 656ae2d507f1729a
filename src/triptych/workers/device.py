"""Where and in what type a worker computes, and how large its pools are there."""

import asyncio
import logging
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.memory.layout import CacheLayout
from triptych.memory.pool import Pool, RowShapes, row_bytes
from triptych.models.checkpoint import Checkpoint
from triptych.models.digests import digest_text
from triptych.runner.cpu.quantisation import quantise
from triptych.settings import MIB, EmbeddingPoolSettings, EngineSettings, WorkerSettings
from triptych.workers.cuda_driver import old_driver_problem
from triptych.workers.device_claims import claim_device
from triptych.workers.gpu_share import GpuShare, MemoryClaim
from triptych.workers.shared_cores import SharedCores
from triptych.workers.watchdog import WatchedThread, WorkContext

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # the same in all of a host's containers


class CpuPoolSize(NamedTuple):
    """The bounds on a pool's default size on a CPU.

    The pool holds the model's context, or more if that fits in `cheap_bytes`, but never over
    `max_tokens`.
    """

    cheap_bytes: int
    max_tokens: int


CPU_EMBEDDING_POOL = CpuPoolSize(32 * MIB, 32768)
CPU_KV_POOL = CpuPoolSize(256 * MIB, 20480)  # Qwen-VL's largest image takes 16,384
GPU_BATCH_TOKENS = 8192
SGLANG_KV_FRACTION = 0.2
# What a KV pool that sizes itself leaves free: a share for fragmentation and for the transports,
# and room for the activations of each vision tower, which runs no trial.
GPU_MARGIN = 0.05
TOWER_BYTES = 4096 * MIB


class Device:
    """The CPU or GPU that a worker computes on, with its dtype and its one model thread."""

    def __init__(
        self, settings: WorkerSettings, context_tokens: int, roles: list["pb.Stage.ValueType"]
    ) -> None:
        self._settings = settings
        self._context_tokens = context_tokens
        self.torch = _torch_device(_device_name(settings))
        self.is_gpu = self.torch.type == "cuda"
        self.dtype = _torch_dtype(settings.dtype, self.is_gpu)
        self.quantization = settings.quantization or ""
        if self.quantization and (self.is_gpu or getattr(settings, "backend", "") == "sglang"):
            raise StartupError(
                "--quantization int8 is for the HF back end on a CPU. On SGLang, give "
                "--sglang-arg quantization=fp8"
            )
        # cuDNN's default would round a float32 patch convolution to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
        self.cores = SharedCores(None if self.is_gpu else settings.cores_file)
        self.sizes_kv_pool = _sizes_kv_pool(settings)
        self.share = self._join_gpu(roles) if self.is_gpu else None
        decodes = pb.STAGE_DECODE in roles
        # All arithmetic is on one thread, since each thread that computes gets an OpenMP team.
        # With more threads than cores, even idle ones, GNU's runtime sleeps at every barrier.
        work_context: WorkContext = nullcontext if decodes else self.cores.wanted
        self.thread = self.new_thread("model", work_context)

    def new_thread(self, name: str, work_context: WorkContext = nullcontext) -> WatchedThread:
        return WatchedThread(name, self._enter_thread, work_context)

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` on the model thread, and wait for its result."""
        return await asyncio.wrap_future(self.thread.submit(function, *arguments))

    async def load(self, loader: Callable[..., Any], checkpoint: Checkpoint, *more: Any) -> Any:
        """Load the encoder or the language model, and quantise it if the settings say so."""
        if not self.quantization:
            return await self.run(loader, checkpoint, self.dtype, self.torch, *more)
        is_half = checkpoint.config.dtype == torch.float16
        narrow = torch.float16 if is_half else torch.bfloat16
        model = await self.run(loader, checkpoint, narrow, self.torch, *more)
        await self.run(quantise, model, self.dtype)
        return model

    def batch_tokens(self, on_cpu: int) -> int:
        """The most tokens in one forward pass. `on_cpu` is the default for a CPU."""
        return self._settings.max_batch_tokens or (GPU_BATCH_TOKENS if self.is_gpu else on_cpu)

    def embedding_pool(self, settings: EmbeddingPoolSettings, shapes: RowShapes) -> Pool:
        rows = settings.embedding_pool_tokens or self._default_tokens(
            row_bytes(shapes, self.dtype), settings.embedding_memory_fraction, CPU_EMBEDDING_POOL
        )
        return Pool("embeddings", rows, shapes, self.dtype, self.torch)

    def kv_rows(self, settings: EngineSettings, layout: CacheLayout, step_tokens: int) -> int:
        """The size of a KV pool that does not size itself."""
        tokens = self.kv_tokens(settings, layout)
        is_a_share = self.is_gpu and not settings.kv_pool_tokens
        return layout.blocks(tokens) if is_a_share else layout.most_rows(tokens, step_tokens)

    def kv_tokens(self, settings: EngineSettings, layout: CacheLayout) -> int:
        """The tokens that such a pool's blocks are to hold, in whole blocks."""
        token_bytes = layout.row_bytes // layout.block_size
        fraction = settings.kv_memory_fraction or SGLANG_KV_FRACTION
        tokens = settings.kv_pool_tokens or self._default_tokens(token_bytes, fraction, CPU_KV_POOL)
        return layout.blocks(tokens) * layout.block_size

    def spare_bytes(self) -> int:
        """The GPU's free memory, less a margin."""
        free, total = torch.cuda.mem_get_info(self.torch)
        return int(free - GPU_MARGIN * total)

    def _default_tokens(self, token_bytes: int, gpu_fraction: float, on_cpu: CpuPoolSize) -> int:
        if not self.is_gpu:
            wanted = max(self._context_tokens, on_cpu.cheap_bytes // token_bytes)
            return min(wanted, on_cpu.max_tokens)
        budget = gpu_fraction * torch.cuda.get_device_properties(self.torch).total_memory
        return max(1, int(budget // token_bytes))

    def _join_gpu(self, roles: list["pb.Stage.ValueType"]) -> GpuShare:
        gpu = torch.cuda.get_device_properties(self.torch)
        # Decode keeps a sequence for the whole of its answer, and prefill only for its prompt.
        pool_weight = 2 if pb.STAGE_DECODE in roles else 1
        claim = MemoryClaim(
            pool_weight=pool_weight if self.sizes_kv_pool else 0,
            reserved_bytes=TOWER_BYTES if pb.STAGE_ENCODER in roles else 0,
        )
        # By its UUID, since containers may number the GPUs differently.
        return GpuShare(self._settings.claims_folder.expanduser() / str(gpu.uuid), claim)

    def _enter_thread(self) -> None:
        if self._settings.threads:
            torch.set_num_threads(self._settings.threads)
        if self.is_gpu:
            torch.cuda.set_device(self.torch)


def _sizes_kv_pool(settings: WorkerSettings) -> bool:
    """Whether the worker would have a KV pool that takes a GPU's free memory."""
    if not isinstance(settings, EngineSettings) or settings.backend == "sglang":
        return False
    return not (settings.kv_pool_tokens or settings.kv_memory_fraction)


def _device_name(settings: WorkerSettings) -> str:
    """--device itself, or the one that this worker claims if it is a list."""
    names = settings.device.replace(",", " ").split()
    if len(names) > 1:
        return claim_device(names, settings.claims_folder.expanduser())
    return settings.device


def _torch_dtype(name: str, is_gpu: bool) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if is_gpu else torch.float32
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _torch_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if not torch.cuda.is_available():
        problem = old_driver_problem()
        if name == "auto":
            if problem:
                logger.warning("running on the CPU, because %s", problem)
            return torch.device("cpu")
        if problem:
            raise StartupError(f"--device is {name}, but {problem}")
    index = int(match[1] or 0)
    count = torch.cuda.device_count()
    if index >= count:
        raise StartupError(f"--device is {name}, but torch sees {count} GPUs")
    return torch.device("cuda", index)


def device_id(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    return digest_text(f"{BOOT_ID.read_text()} {sorted(os.sched_getaffinity(0))}")
