"""What the runners must know of a mixture of experts."""

from typing import Any

import torch

from triptych.runner.interface import RunnerInputs


def expert_layers(model: Any) -> list[Any]:
    return [each for each in model.modules() if hasattr(each, "has_gate")]


def has_grouped_product(inputs: RunnerInputs) -> bool:
    """Whether torch runs all of a layer's experts as one kernel, with no wait for the host."""
    cache = inputs.cache
    is_possible = cache.is_cuda and cache.dtype == torch.bfloat16
    return is_possible and torch.cuda.get_device_capability(cache.device)[0] in (9, 10)


def choose_experts_kernel(inputs: RunnerInputs) -> None:
    """For a small batch transformers would copy each token's experts, to save launches.

    A graph has no launches to save, and the copies triple the bytes that its step moves.
    """
    if (layers := expert_layers(inputs.model)) and has_grouped_product(inputs):
        for layer in layers:
            layer.config._experts_implementation = "grouped_mm"
