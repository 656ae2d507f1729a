"""Runners that compare one fast part with the plain one, layer by layer, on the same inputs.

Whole steps cannot be compared. In 16 bits, later layers magnify a difference in the last bit, or
choose other experts for it, and a right kernel's logits then lie as far off as a wrong one's.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triptych.runner.attention.paged import PagedAttention
from triptych.runner.batch import Batch
from triptych.runner.experts import expert_layers
from triptych.runner.fast_paths import check_close, check_errors, layer_errors, relative_errors
from triptych.runner.gpu.layers import kernel_of, with_kernel
from triptych.runner.hf import HfRunner, Paged, call_layer
from triptych.runner.interface import Runner, RunnerInputs, StepAttention
from triptych.runner.recurrent import PagedStates, RecurrentStep

# A last bit can send a token to another expert, in a layer that is compiled rightly.
SPARED_WITH_EXPERTS = 0.1


def comparing_attention(fast: HfRunner) -> Runner:
    def for_step(cache: Tensor, batch: Batch) -> StepAttention:
        kernel, plain = fast.attention(cache, batch), PagedAttention(cache, batch)

        def attend(*arguments: Any, **options: Any) -> Tensor:
            found, expected = kernel(*arguments, **options), plain(*arguments, **options)
            check_close("outputs", found, expected)
            return expected

        return attend

    return HfRunner(fast.inputs, attention=for_step)


def comparing_states(fast: HfRunner) -> Runner:
    class ComparedStates(PagedStates):
        """The reference's states, with the fast kernels run beside them."""

        def __init__(self, inputs: RunnerInputs, batch: Batch) -> None:
            super().__init__(inputs, batch)
            self._fast = fast.states(inputs, batch)

        def of_layer(self, layer: int) -> RecurrentStep:
            return partial(self._compare, layer)

        def _compare(self, layer: int, module: Any, hidden: Tensor) -> Tensor:
            tensors = self.recurrent, self.convolution
            before = [each.load(layer) for each in tensors]
            found = self._fast.of_layer(layer)(module, hidden)
            stored = [each.load(layer) for each in tensors]
            for each, values in zip(tensors, before, strict=True):
                each.store(values, layer)
            expected = super().of_layer(layer)(module, hidden)
            check_close("outputs", found, expected)
            for each, values in zip(tensors, stored, strict=True):
                check_errors("states", relative_errors(values, each.load(layer)), hidden.dtype)
            return expected

    return HfRunner(fast.inputs, states=ComparedStates)


def comparing_layers(fast: HfRunner) -> Runner:
    """Each layer's kernel runs once for both, since a recurrent one must not run twice."""
    spared = SPARED_WITH_EXPERTS if expert_layers(fast.inputs.model) else 0
    errors: list[Tensor] = []

    def compare(layer: Any, paged: Paged, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
        recorded: list[Any] = []  # the kernel's arguments, and then its result

        def record(*arguments: Any) -> Tensor:
            result = kernel_of(paged)(*arguments)
            recorded.extend((*arguments, result.clone()))
            return result

        def replay(*arguments: Any) -> Any:
            for found, expected in zip(arguments, recorded, strict=False):
                if isinstance(expected, Tensor):
                    check_errors("kernels' inputs", relative_errors(found, expected), hidden.dtype)
            return recorded[-1]

        expected = call_layer(layer, with_kernel(paged, record), hidden, *others, **options)
        found = fast.call_layer(layer, with_kernel(paged, replay), hidden, *others, **options)
        errors.append(layer_errors(found, expected, hidden))
        return expected

    def run(batch: Batch) -> Tensor:
        errors.clear()
        logits = replace(fast, call_layer=compare)(batch)
        check_errors("outputs", torch.cat(errors), fast.inputs.cache.dtype, spared)
        return logits

    return run
