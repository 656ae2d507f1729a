"""The least time in which a device could do a piece of Qwen2.5-VL's work.

A step's floor is the longer of two times: reading its weights and KV at the speed of a copy, and
doing its arithmetic at the speed of a large matrix product.
"""

import math
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

COPIED_BYTES = 2**30  # far more than any cache holds
PRODUCT_SIDE = {"cuda": 8192, "cpu": 1024}
TRIES, CALLS_IN_A_TRY = 5, 4


@dataclass(frozen=True)
class Hardware:
    """What a device was measured to do."""

    name: str
    item_bytes: int
    bytes_per_second: float
    flops_per_second: float

    def step_seconds(self, items_read: float, flops: float) -> float:
        reading = items_read * self.item_bytes / self.bytes_per_second
        return max(reading, flops / self.flops_per_second)


def measure_hardware(device_name: str, dtype_name: str) -> Hardware:
    device, dtype = torch.device(device_name), getattr(torch, dtype_name)
    source, target = torch.ones(2, COPIED_BYTES, dtype=torch.uint8, device=device)
    side = PRODUCT_SIDE[device.type]
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    is_gpu = device.type == "cuda"
    return Hardware(
        name=torch.cuda.get_device_name(device) if is_gpu else f"{platform.machine()} CPU",
        item_bytes=dtype.itemsize,
        # A copy reads each byte and writes it.
        bytes_per_second=2 * COPIED_BYTES / _best_seconds(lambda: target.copy_(source), device),
        flops_per_second=2 * side**3 / _best_seconds(lambda: left @ right.T, device),
    )


def _best_seconds(call: Callable[[], object], device: torch.device) -> float:
    best = math.inf
    for _ in range(TRIES):
        started = time.perf_counter()
        for _ in range(CALLS_IN_A_TRY):
            call()
        torch.get_device_module(device).synchronize(device)
        best = min(best, time.perf_counter() - started)
    return best / CALLS_IN_A_TRY


class Floors:
    """The floors of one model on one device, in seconds."""

    def __init__(self, config: Any, hardware: Hardware) -> None:
        self._hardware = hardware
        self._vision = config.vision_config
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(config)
        self._layer_weights = _count_weights(model.get_decoder().layers)
        self._head_weights = _count_weights(model.lm_head)
        self._merger_weights = _count_weights(model.model.visual.merger)
        self._patch_weights = _count_weights(model.model.visual) - self._merger_weights
        text = config.text_config
        head_size = text.hidden_size // text.num_attention_heads
        self._kv_items = 2 * text.num_hidden_layers * text.num_key_value_heads * head_size
        # For one query and one key: their score, and the key's share of the weighted sum.
        self._pair_flops = 4 * text.num_hidden_layers * text.hidden_size

    def token(self, context: float, streams: int = 1) -> float:
        """One decode step of `streams` answers, each with `context` tokens behind it."""
        weights = self._layer_weights + self._head_weights
        return self._hardware.step_seconds(
            items_read=weights + streams * context * self._kv_items,
            flops=streams * (2 * weights + context * self._pair_flops),
        )

    def prefill(self, tokens: int, prompts: int = 1) -> float:
        """Reading `prompts` prompts of `tokens` each. Only a prompt's last token needs logits."""
        causal_pairs = tokens * (tokens + 1) / 2
        linear_flops = 2 * (tokens * self._layer_weights + self._head_weights)
        return self._hardware.step_seconds(
            items_read=self._layer_weights + self._head_weights,
            flops=prompts * (linear_flops + causal_pairs * self._pair_flops),
        )

    def tower(self, patches: int) -> float:
        """Encoding one image. The windows at its edges are counted as whole ones."""
        vision = self._vision
        tokens = patches / vision.spatial_merge_size**2
        window_patches = min(patches, (vision.window_size // vision.patch_size) ** 2)
        full_layers = len(vision.fullatt_block_indexes)
        keys = full_layers * patches + (vision.depth - full_layers) * window_patches
        linear_flops = 2 * (patches * self._patch_weights + tokens * self._merger_weights)
        return self._hardware.step_seconds(
            items_read=self._patch_weights + self._merger_weights,
            flops=linear_flops + 4 * patches * keys * vision.hidden_size,
        )


def _count_weights(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)
