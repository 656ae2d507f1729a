"""Compiles the attention kernels to machine code without a GPU, and prints their shared memory."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from triptych.runner.attention import triton_kernel

# Compute capability, type, heads, KV heads, head size, window and new tokens.
CASES = [
    (90, torch.bfloat16, 28, 4, 128, 0, 1),
    (90, torch.bfloat16, 28, 4, 128, 0, 100),
    (86, torch.float16, 32, 8, 128, 4096, 100),
    (80, torch.float32, 9, 3, 80, 0, 100),
    (90, torch.bfloat16, 32, 16, 256, 1024, 100),
    (86, torch.bfloat16, 32, 4, 512, 0, 100),
]


class Compiling:
    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        def warm_up(*arguments, **constants):
            compiled = self._kernel.warmup(*arguments, grid=grid, **constants)
            assert compiled.asm["cubin"]
            print(compiled.metadata.shared)

        return warm_up


triton_kernel._attend = Compiling(triton_kernel._attend)
triton_kernel._merge = Compiling(triton_kernel._merge)
triton_kernel._processors = lambda device: 132
for capability, dtype, heads, kv_heads, size, window, tokens in CASES:
    driver = SimpleNamespace(
        get_current_device=lambda number=capability: number,
        get_current_stream=lambda device: 0,
        get_current_target=lambda number=capability: GPUTarget("cuda", number, 32),
    )
    triton.runtime.driver.set_active(driver)
    indices = torch.zeros(2, 8, dtype=torch.long)
    batch = SimpleNamespace(
        query_lengths=[tokens],
        horizons=indices if window == 1024 else None,
        block_tables=indices,
        query_starts=indices,
        context_ends=indices,
    )
    cache = torch.empty(8, 2, 16, 2, kv_heads, size, dtype=dtype).select(1, 1)
    triton_kernel.paged_attention(
        torch.empty(tokens, heads, size, dtype=dtype), cache, batch, 0.1, window
    )
