"""Faster float32 linear layers on x86, for weights that were published in 16 bits.

A decode step reads every weight once, so it is bound by memory. These layers keep the weights in
16 bits and still compute in float32. Plain `F.linear` also slows badly from a batch of four.
"""

from typing import Any

import torch
from torch import Tensor, nn

# float16 holds every bfloat16 weight exactly, except the tiniest, which it rounds by this much.
SUBNORMAL_ROUNDING = 2**-25


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed: Any = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)
        self._multiply: Any = torch.ops.quantized.linear_dynamic_fp16.op

    def forward(self, inputs: Tensor) -> Tensor:
        # Looking for overrides on the packed weights would cost a fifth of the whole step.
        with torch._C.DisableTorchFunction():
            outputs: Tensor = self._multiply(inputs, self._packed)
        return outputs


def pack_linears(model: nn.Module) -> None:
    """Replace each linear layer that loses nothing by it."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear) and _fits_in_16_bits(child.weight):
                setattr(parent, name, PackedLinear(child))


def _fits_in_16_bits(weight: Tensor) -> bool:
    if not weight.is_cpu or weight.dtype != torch.float32:
        return False
    return bool(weight.half().float().sub_(weight).abs_().max() <= SUBNORMAL_ROUNDING)
