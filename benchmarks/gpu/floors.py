"""The least time in which a device could do a piece of a model's work.

A step's floor is the longer of two times: reading its weights and KV at the speed of a copy, and
doing its arithmetic at the speed of a large matrix product.
"""

import math
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from triptych.memory.layout import STATE_ITEM_BYTES, FullKv, RecurrentState, SharedKv, WindowKv
from triptych.models.families.registry import family_for
from triptych.runner.experts import expert_layers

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
        self._vision, self._text = config.vision_config, config.text_config
        with torch.device("meta"):
            self._model = model = AutoModelForImageTextToText.from_config(config)
        self._caches = family_for(config.model_type)(Path(), config).layer_caches
        self._expert_weights = sum(map(_count_weights, expert_layers(model)))
        self._dense_weights = _count_weights(model.get_decoder().layers) - self._expert_weights
        self._head_weights = _count_weights(model.lm_head)

    def token(self, context: float, streams: int = 1) -> float:
        """One decode step of `streams` answers, each with `context` tokens behind it."""
        flops = 2 * (self._layer_weights(1) + self._head_weights)
        for keys, cache in self._attention_layers(context):
            flops += keys * self._pair_flops(cache)
        return self._hardware.step_seconds(self.token_items(context, streams), streams * flops)

    def token_items(self, context: float, streams: int) -> float:
        """The weights and the KV that such a step reads. A state is read and written."""
        own = sum(
            2 * keys * each.kv_heads * each.head_size
            for keys, each in self._attention_layers(context)
        )
        states = sum(sum(each.sizes) for each in self._caches if isinstance(each, RecurrentState))
        own += 2 * states * STATE_ITEM_BYTES / self._hardware.item_bytes
        return self._layer_weights(streams) + self._head_weights + streams * own

    def prefill(self, tokens: int, prompts: int = 1) -> float:
        """Reading `prompts` prompts of `tokens` each. Only a prompt's last token needs logits."""
        flops = 2 * (tokens * self._layer_weights(1) + self._head_weights)
        for keys, cache in self._attention_layers(tokens):
            flops += (tokens * keys - keys * (keys - 1) / 2) * self._pair_flops(cache)
        read = self._layer_weights(tokens * prompts) + self._head_weights
        return self._hardware.step_seconds(read, prompts * flops)

    def tower(self, patches: int) -> float:
        """Encoding one image, with a Qwen's tower. The windows at its edges count as whole ones."""
        vision, tower = self._vision, self._model.model.visual
        patch_weights = _count_weights(tower.patch_embed) + _count_weights(tower.blocks)
        mergers = [tower.merger, *getattr(tower, "deepstack_merger_list", ())]
        merger_weights = sum(map(_count_weights, mergers))
        keys = vision.depth * patches
        if (full_layers := getattr(vision, "fullatt_block_indexes", None)) is not None:
            window = min(patches, (vision.window_size // vision.patch_size) ** 2)
            keys = len(full_layers) * patches + (vision.depth - len(full_layers)) * window
        tokens = patches / vision.spatial_merge_size**2
        linear_flops = 2 * (patches * patch_weights + tokens * merger_weights)
        return self._hardware.step_seconds(
            items_read=patch_weights + merger_weights,
            flops=linear_flops + 4 * patches * keys * vision.hidden_size,
        )

    def _layer_weights(self, tokens: int) -> float:
        """Those that any of so many tokens uses."""
        if not self._expert_weights:
            return self._dense_weights
        share = experts_share(self._text.num_experts, self._text.num_experts_per_tok, tokens)
        return self._dense_weights + share * self._expert_weights

    def _attention_layers(self, context: float) -> Iterator[tuple[float, FullKv | WindowKv]]:
        """What each one reads: how many keys, and of what shape."""
        for cache in self._caches:
            if isinstance(cache, SharedKv):
                cache = self._caches[cache.source_layer]
            if isinstance(cache, FullKv | WindowKv):
                yield min(context, getattr(cache, "window", context)), cache

    def _pair_flops(self, cache: FullKv | WindowKv) -> int:
        """For one query and one key: their score, and the key's share of the weighted sum."""
        return int(4 * self._text.num_attention_heads * cache.head_size)


def experts_share(experts: int, chosen: int, tokens: int) -> float:
    """How much of a layer's experts some tokens use, if each chooses evenly at random."""
    return 1 - (1 - chosen / experts) ** tokens


def _count_weights(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)
