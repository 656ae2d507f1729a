"""Stacks the linear layers that read the same input, so that one product serves them all."""

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

# By their names in transformers: those of attention, of a gated MLP, and of Gated DeltaNet.
SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


class LinearWeights(NamedTuple):
    """A linear layer's parameters, in the order that torch's `linear` takes them."""

    weight: Tensor
    bias: Tensor | None


def stacked_weights(*linears: nn.Linear) -> LinearWeights:
    """The layers' own weights become views of the result, so none is held twice."""
    if len(linears) == 1:
        return LinearWeights(linears[0].weight, linears[0].bias)
    weight = torch.cat([each.weight for each in linears])
    views = weight.split([each.out_features for each in linears])
    for each, view in zip(linears, views, strict=True):
        each.weight.data = view
    has_bias = linears[0].bias is not None
    bias = torch.cat([each.bias for each in linears]) if has_bias else None
    return LinearWeights(weight, bias)


class StackedLinear(nn.Module):
    """One layer of a stack. Compiled, it is a slice of the whole stack's product.

    The compiler then finds the same product in each layer of the stack, and keeps one.
    """

    def __init__(self, own: nn.Linear, stack: nn.ParameterDict, start: int) -> None:
        super().__init__()
        self._own: nn.Linear = own
        self._stack: Any = stack
        self._start, self._count = start, own.out_features

    def forward(self, inputs: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return linear(inputs, self._own.weight, self._own.bias)
        outputs = linear(inputs, self._stack.weight, self._stack.bias)
        return outputs.narrow(-1, self._start, self._count)


def stack_projections(model: nn.Module) -> None:
    """Quantised layers, and those that are stacked already, are left as they are."""
    for module in list(model.modules()):
        for names in SAME_INPUT:
            group = {name: each for name, each in module.named_children() if name in names}
            linears = [each for each in group.values() if _is_plain(each)]
            has_like_biases = len({each.bias is None for each in linears}) == 1
            if len(linears) == len(group) > 1 and has_like_biases:
                _stack(module, dict(zip(group, linears, strict=True)))


def _is_plain(module: nn.Module) -> TypeGuard[nn.Linear]:
    return type(module) is nn.Linear and module.state_dict().keys() <= {"weight", "bias"}


def _stack(parent: nn.Module, linears: dict[str, nn.Linear]) -> None:
    stack = nn.ParameterDict(stacked_weights(*linears.values())._asdict()).requires_grad_(False)
    start = 0
    for name, each in linears.items():
        setattr(parent, name, StackedLinear(each, stack, start))
        start += each.out_features
