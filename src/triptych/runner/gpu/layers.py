"""Compiles transformers' decoder layers. Those of one kind share their code.

What touches the pool stays outside, behind an operator that the compiler cannot see into. So the
code depends on no layer's number, no pool's size and no batch's sequences.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triptych.runner.compiling import Compiled
from triptych.runner.hf import Paged, call_layer

Kernel = Callable[..., Tensor]

compiled_layer = Compiled(call_layer)
_kernel: ContextVar[Kernel] = ContextVar("kernel")  # of the layer that is running


@torch.library.custom_op("triptych::attend", mutates_args=())
def _attend(query: Tensor, entries: Tensor | None, scale: float, window: int | None) -> Tensor:
    return _kernel.get()(query, entries, scale, window)


@torch.library.custom_op("triptych::delta_rule", mutates_args=())
def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, kept: Tensor
) -> Tensor:
    return _kernel.get()(query, key, value, decay, beta, kept)


_attend.register_fake(lambda query, *others: query.new_empty(query.shape))
_delta_rule.register_fake(lambda query, key, value, *others: value.new_empty(value.shape))


def call_compiled(layer: Any, paged: Paged, *arguments: Any, **options: Any) -> Tensor:
    operator = _delta_rule if hasattr(paged, "rule") else _attend
    token = _kernel.set(kernel_of(paged))
    try:
        return compiled_layer(layer, with_kernel(paged, operator), *arguments, **options)
    finally:
        _kernel.reset(token)


def kernel_of(paged: Paged) -> Kernel:
    return getattr(paged, "rule", paged)


def with_kernel(paged: Any, kernel: Kernel) -> Paged:
    return replace(paged, rule=kernel) if hasattr(paged, "rule") else kernel
