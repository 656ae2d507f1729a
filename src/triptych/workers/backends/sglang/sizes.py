"""How much of each of its GPUs SGLang's engine takes, for the weights, the KV and the states."""

from typing import Any

import torch

from triptych.errors import StartupError
from triptych.memory.layout import CacheLayout
from triptych.models.checkpoint import Checkpoint
from triptych.models.weight_files import read_headers
from triptych.models.weights.memory import check_fits
from triptych.settings import LanguageSettings
from triptych.workers.device import Device

USUAL_SPARE_TOKENS = 512  # SGLang's default
# The most recurrent states that SGLang sets aside for a request: its own, and those for the cache.
STATES_PER_REQUEST = 5
# With any of these, what a GPU holds does not follow from the size of the weights.
RESIZING_OPTIONS = ("quantization", "cpu_offload_gb", "pp_size", "nnodes")


def context_margin(block_size: int) -> int:
    """SGLang keeps this much of a context for itself, so it is told of one that much longer."""
    return 6 + 2 * block_size


def tensor_parallel_size(options: dict[str, Any]) -> int:
    """`options` are those of --sglang-arg, here and below."""
    size = options.get("tp_size", 1)
    if not isinstance(size, int) or size < 1:
        raise StartupError(f"--sglang-arg tp_size must be a number of GPUs, not {size!r}")
    return size


def check_engine_fits(
    checkpoint: Checkpoint, skeleton: Any, device: Device, options: dict[str, Any]
) -> None:
    """Refuse weights that are too large for the engine's first GPU."""
    if options.keys() & RESIZING_OPTIONS:
        return
    if checkpoint.quantisation:
        stored = read_headers(checkpoint.weight_files)
        size_bytes = sum(tensor.size_bytes for tensor in stored.values())
    else:
        size_bytes = skeleton.num_parameters() * device.dtype.itemsize
    gpus = tensor_parallel_size(options)
    if device.is_gpu and device.torch.index + gpus > torch.cuda.device_count():
        raise StartupError(
            f"--sglang-arg tp_size={gpus} takes {gpus} GPUs from {device.torch} on, but torch sees "
            f"{torch.cuda.device_count()} in all"
        )
    what = checkpoint.name if gpus == 1 else f"each of {gpus} parts of {checkpoint.name}"
    check_fits(what, size_bytes // gpus, device.torch)


def pool_arguments(
    checkpoint: Checkpoint, device: Device, settings: LanguageSettings, options: dict[str, Any]
) -> dict[str, Any]:
    is_sized = settings.kv_pool_tokens or settings.kv_memory_fraction
    if device.share and device.share.is_alone() and not is_sized:
        return {}  # SGLang then gives its pools all that the weights and a step leave
    layout = checkpoint.family.cache_layout(settings.block_size, device.dtype.itemsize)
    kv_blocks = state_blocks = layout.blocks(device.kv_tokens(settings, layout))
    if device.is_gpu and not settings.kv_pool_tokens:
        kv_blocks, state_blocks = divide_share(kv_blocks, layout, options)
    pool_tokens = kv_blocks * settings.block_size
    # Decode admits a request only with this much to spare, which must not cost it any context.
    spare_tokens = min(USUAL_SPARE_TOKENS, pool_tokens - checkpoint.context_tokens)
    spare_blocks = max(1, spare_tokens // settings.block_size)
    arguments = {
        "max_total_tokens": pool_tokens,
        "num_reserved_decode_tokens": spare_blocks * settings.block_size,
    }
    if layout.state_rows:
        # Left alone, SGLang gives the states nearly half of the GPU, whatever our share is.
        requests = state_blocks // layout.state_rows // STATES_PER_REQUEST
        requests = min(max(1, requests), settings.max_batch_size)
        arguments["max_mamba_cache_size"] = requests * STATES_PER_REQUEST
        arguments["disaggregation_decode_extra_slots"] = 0  # each would be one more state
    return arguments


def divide_share(blocks: int, layout: CacheLayout, options: dict[str, Any]) -> tuple[int, int]:
    """Turn one GPU's share into the engine's space for KV and for states, all in whole blocks.

    Tensor parallelism deals out the heads. GPUs beyond the number of KV heads hold copies.
    """
    gpus = 1 if options.get("enable_dp_attention") else tensor_parallel_size(options)
    _, _, _, kv_heads, _ = layout.block_shape
    for_states = blocks // 2 if layout.state_rows else 0
    return (blocks - for_states) * min(gpus, kv_heads), for_states * gpus
