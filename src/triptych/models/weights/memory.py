"""Says what to do about weights that are too large for a device, before loading them and after."""

from pathlib import Path

import psutil
import torch

from triptych.errors import StartupError

GIB = 2**30
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
GPU_ADVICE = (
    "Give this worker a GPU of its own with --device, or give the others on it a lower "
    "--kv-memory-fraction. With --backend sglang, quantised weights stay small, and "
    "--sglang-arg tp_size=N spreads a model over N GPUs"
)
CPU_ADVICE = (
    "Free some memory, shrink the weights with --dtype bfloat16 or --quantization int8, load them "
    "only once with --topology epd, or choose a smaller model"
)


def check_fits(what: str, needed_bytes: int, device: torch.device) -> None:
    if needed_bytes > (free := free_bytes(device)):
        raise StartupError(
            f"{what} needs {needed_bytes / GIB:.1f} GiB, but {device} has {free / GIB:.1f} GiB "
            f"free. {_advice(device)}"
        )


def check_not_out_of_memory(error: Exception, what: str, device: torch.device) -> None:
    """Raise `StartupError` if `error` says that the device, or the host, ran out of memory."""
    if not isinstance(error, torch.OutOfMemoryError):
        # On the host, torch and safetensors raise general errors with the system's words in them.
        if not isinstance(error, MemoryError) and "allocate memory" not in str(error):
            return
        device = torch.device("cpu")
    raise StartupError(f"{device} ran out of memory for {what}. {_advice(device)}") from error


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused_cache = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_cache
    available = psutil.virtual_memory().available
    # A container sees the whole host's memory, but is killed without a word at its own limit.
    limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else "max"
    return available if limit == "max" else min(available, int(limit))


def _advice(device: torch.device) -> str:
    return GPU_ADVICE if device.type == "cuda" else CPU_ADVICE
