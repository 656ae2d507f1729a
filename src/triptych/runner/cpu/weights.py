"""Lays a linear layer's weights out in the panels that linear.h reads."""

import ctypes

from torch import Tensor
from torch.nn.functional import pad

from triptych.runner.cpu import structures

# float16 holds every bfloat16 weight exactly, except the tiniest, which it rounds by this much.
SUBNORMAL_ROUNDING = 2**-25


def pack_linear(
    library: ctypes.CDLL, weight: Tensor, bias: Tensor | None
) -> structures.LinearStruct:
    """Pack a linear layer into panels.

    A decode step reads every weight once, so weights that fit in 16 bits are kept in 16.
    """
    outputs, inputs = weight.shape
    width = ctypes.c_int64.in_dll(library, "panel_width").value
    padding = -outputs % width
    halves = weight.half()
    rounding = halves.float().sub_(weight).abs_().max()
    is_half = bool(rounding <= SUBNORMAL_ROUNDING)
    padded = pad(halves if is_half else weight, (0, 0, 0, padding))
    return structures.LinearStruct(
        panels=padded.unflatten(0, (-1, width)).transpose(1, 2),
        bias=pad(weight.new_zeros(outputs) if bias is None else bias, (0, padding)),
        inputs=inputs,
        outputs=outputs,
        is_half=is_half,
    )
