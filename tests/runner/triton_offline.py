"""Compiles the attention kernels to machine code without a GPU, and describes each."""

import json
import re
import subprocess
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from triptych.runner.attention import triton_kernel

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
# Compute capability, type, heads, KV heads, head size, window and new tokens.
CASES = [
    (90, torch.bfloat16, 28, 4, 128, 0, 1),
    (90, torch.bfloat16, 28, 4, 128, 0, 100),
    (86, torch.float16, 32, 8, 128, 4096, 100),
    (80, torch.float32, 9, 3, 80, 0, 100),
    (90, torch.bfloat16, 32, 16, 256, 1024, 100),
    (86, torch.bfloat16, 32, 4, 512, 0, 100),
    (90, torch.bfloat16, 32, 4, 512, 0, 100),
    (90, torch.bfloat16, 32, 4, 512, 0, 1),
]


class Compiling:
    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        def warm_up(*arguments, **constants):
            compiled = self._kernel.warmup(*arguments, grid=grid, **constants)
            with NamedTemporaryFile() as file:
                file.write(compiled.asm["cubin"])
                file.flush()
                command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
                usage = subprocess.check_output(command, text=True)
            facts = {
                "capability": capability,
                "head_size": size,
                "is_for_prompts": tokens > 1,
                "shared_bytes": compiled.metadata.shared,
                "most_shared_bytes": SHARED_BYTES[capability],
                "uses_wgmma": "wgmma" in compiled.asm["ptx"],
                "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
            }
            print(json.dumps(facts))

        return warm_up


triton_kernel._attend = Compiling(triton_kernel._attend)
triton_kernel._merge = Compiling(triton_kernel._merge)
triton_kernel._gpu = lambda device: SimpleNamespace(
    multi_processor_count=132, shared_memory_per_block_optin=SHARED_BYTES[capability]
)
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
