"""Checks whether workers can run well on this host."""

import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import combinations
from pathlib import Path

from triptych.errors import StartupError
from triptych_cli.doctor.finding import Finding, Verdict
from triptych_cli.extras import require

KERNEL_DRIVER = Path("/proc/driver/nvidia/version")
CPU_INFO = Path("/proc/cpuinfo")


def check_host() -> Iterator[Finding]:
    try:
        require("hf")
    except StartupError:
        yield Verdict.WARN, "workers cannot run here: the `hf` extra is not installed"
        return
    yield Verdict.OK, ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    yield from _gpus()
    if not KERNEL_DRIVER.exists():
        yield judge_processor(set(CPU_INFO.read_text().split()))
    yield _nixl()
    yield from _kernel()


def _gpus() -> Iterator[Finding]:
    import torch

    if not torch.cuda.is_available():
        yield _why_no_gpu()
        return
    indices = range(torch.cuda.device_count())
    for index in indices:
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(index))
        name = torch.cuda.get_device_name(index)
        yield Verdict.OK, f"cuda:{index} is a {name} with {free:.0f} of {total:.0f} GiB free"
    for one, other in combinations(indices, 2):
        if torch.cuda.can_device_access_peer(one, other):
            yield Verdict.OK, f"cuda:{one} and cuda:{other} have peer access"
        else:
            yield Verdict.WARN, f"cuda:{one} and cuda:{other} have no peer access: copies are slow"
    yield _cupy()


def judge_processor(flags: set[str]) -> Finding:
    """Every setting works on every processor, but each needs its own instructions to be fast."""
    has_bfloat16 = bool(flags & {"avx512_bf16", "amx_bf16"})
    if flags & {"avx512_vnni", "avx_vnni"}:
        advice = "--quantization int8 is fastest on this processor"
    elif "avx2" in flags:
        advice = "this processor lacks VNNI, so --quantization int8 speeds up only a lone answer"
    else:
        advice = "float32 is fastest on this processor, and --quantization int8 only saves memory"
    gain = "also speeds up images and prompts" if has_bfloat16 else "only saves memory"
    return Verdict.OK, f"{advice}. --dtype bfloat16 {gain}. The default, float32, is exact"


def _why_no_gpu() -> Finding:
    import torch

    from triptych.workers.cuda_driver import driver_cuda_version, old_driver_problem

    if problem := old_driver_problem():
        return Verdict.FAIL, problem
    if not KERNEL_DRIVER.exists():
        return Verdict.WARN, "no GPU: workers will use the CPU, and need no CuPy"
    if not driver_cuda_version():
        return Verdict.FAIL, (
            "an NVIDIA driver is loaded, but its libcuda.so.1 is not found. Give the container a "
            "GPU, or put the library's folder on LD_LIBRARY_PATH"
        )
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    return Verdict.FAIL, f"an NVIDIA driver is loaded, but torch ({cuda}) sees no GPU"


def _cupy() -> Finding:
    import torch

    from triptych.memory.pool import Pool

    try:
        Pool("test", 1, {"test": (1024,)}, torch.uint8, torch.device("cuda", 0))
    except StartupError as error:
        return Verdict.FAIL, str(error)
    return Verdict.OK, "CuPy allocates GPU pools"


def _nixl() -> Finding:
    from triptych.transfer.agent import NixlAgent

    try:
        agent = NixlAgent(secrets.token_hex(8), ThreadPoolExecutor(1), loopback_only=True)
    except (ImportError, StartupError) as error:
        return Verdict.FAIL, str(error)
    return Verdict.OK, f"NIXL {version('nixl')} starts on UCX; plugins: {', '.join(agent.plugins)}"


def _kernel() -> Iterator[Finding]:
    import resource

    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > 1:
        yield (
            Verdict.WARN,
            "kernel.yama.ptrace_scope is above 1, which forbids shared-memory copies",
        )
    has_rdma = any(Path("/sys/class/infiniband").glob("*"))
    if has_rdma and resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
        yield Verdict.WARN, "RDMA needs unlimited locked memory: ulimit -l unlimited"
