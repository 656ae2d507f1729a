"""Lays a linear layer's weights out in the panels that linear.h reads."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from triptych.runner.cpu.structures import LinearStruct

# float16 holds every bfloat16 weight exactly, except the tiniest, which it rounds by this much.
SUBNORMAL_ROUNDING = 2**-25
GROUP = 64  # as in int8.h, which says why a group is transformed
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6)
ROWS_AT_ONCE = 1024  # that are held in float32


class PanelFormat(IntEnum):
    """product.h's `Format`."""

    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3

    @classmethod
    def of(cls, dtype: torch.dtype) -> "PanelFormat":
        return cls[str(dtype).removeprefix("torch.").upper()]


class Int8Weights(NamedTuple):
    """A quantised matrix, before it is laid out for a processor."""

    values: Tensor  # [outputs, groups, GROUP] of uint8, which stand for 128 less
    scales: Tensor  # [outputs, groups] of bfloat16
    inputs: int

    @classmethod
    def of(cls, weight: Tensor) -> "Int8Weights":
        parts = []
        for rows in weight.split(ROWS_AT_ONCE):
            groups = pad(rows.float(), (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
            groups = groups @ (HADAMARD / GROUP)
            scales = (groups.abs().amax(2) / 127).clamp(min=1e-30).bfloat16()
            values = (groups / scales[..., None]).round_().clamp_(-128, 127).add_(128)
            parts.append(cls(values.to(torch.uint8), scales, rows.shape[1]))
        return cls.stacked(parts)

    @classmethod
    def stacked(cls, parts: Sequence["Int8Weights"]) -> "Int8Weights":
        values, scales, [inputs, *_] = zip(*parts, strict=True)
        return cls(torch.cat(values), torch.cat(scales), inputs)

    @classmethod
    def unpacked(cls, layer: LinearStruct) -> "Int8Weights":
        values, scales = layer.values["parts"]
        values = values.permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)
        scales = scales.permute(0, 2, 4, 3, 1).flatten(1, 3)[:, : len(values) // len(scales)]
        return cls(values[: layer.outputs], scales.flatten(0, 1)[: layer.outputs], layer.inputs)

    def panels(self, width: int, lanes: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The bytes of `[panels, groups]` of `WeightGroup`, and a view of each of its fields."""
        values = _in_panels(self.values, width).unflatten(3, (-1, 4)).permute(0, 2, 3, 1, 4)
        scales = pad(_in_panels(self.scales, width), (0, 0, 0, -width % (2 * lanes)))
        scales = scales.unflatten(1, (-1, 2, lanes)).permute(0, 4, 1, 3, 2).contiguous()
        whole = torch.cat((values.flatten(2), scales.flatten(2).view(torch.uint8)), 2)
        first, second = whole.tensor_split([width * GROUP], dim=2)
        return whole, (first.view(values.shape), second.view(torch.bfloat16).view(scales.shape))


def pack_linear(
    library: ctypes.CDLL, weight: Tensor | Int8Weights, bias: Tensor | None, may_narrow: bool = True
) -> LinearStruct:
    """A decode step reads every weight once, so those that fit in 16 bits are kept in 16."""
    width = ctypes.c_int64.in_dll(library, "panel_width").value
    parts = None
    if isinstance(weight, Int8Weights):
        outputs, inputs = len(weight.values), weight.inputs
        panels, parts = weight.panels(width, ctypes.c_int64.in_dll(library, "vector_width").value)
        kind = PanelFormat.INT8
    elif weight.dtype == torch.bfloat16 and multiplies_bfloat16(library):
        outputs, inputs = weight.shape
        pairs = pad(weight, (0, inputs % 2)).unflatten(1, (-1, 2))
        panels, kind = _in_panels(pairs, width).transpose(1, 2), PanelFormat.BFLOAT16
    else:
        outputs, inputs = weight.shape
        is_half = may_narrow and all(map(_fits_float16, weight.split(ROWS_AT_ONCE)))
        panels = _in_panels(weight.half() if is_half else weight.float(), width).transpose(1, 2)
        kind = PanelFormat.FLOAT16 if is_half else PanelFormat.FLOAT32
    bias = _in_panels(torch.zeros(outputs) if bias is None else bias.float(), width)
    # C never sees `parts`, by which `Int8Weights.unpacked` reads the panels back.
    return LinearStruct(
        panels=panels,
        bias=bias,
        inputs=inputs,
        outputs=outputs,
        format=kind,
        panel_bytes=panels[0].nbytes,
        parts=parts,
    )


def multiplies_bfloat16(library: ctypes.CDLL) -> bool:
    return bool(ctypes.c_int64.in_dll(library, "multiplies_bfloat16").value)


def has_amx(library: ctypes.CDLL) -> bool:
    return bool(ctypes.c_int64.in_dll(library, "has_amx").value)


def scratch_for(rows: int, inputs: int) -> Tensor:
    """Room for a layer's inputs in any format. A group that is not full takes 18 floats."""
    return torch.empty(rows, inputs + 18)


def _fits_float16(rows: Tensor) -> bool:
    return bool(rows.half().float().sub_(rows).abs_().max() <= SUBNORMAL_ROUNDING)


def _in_panels(rows: Tensor, width: int) -> Tensor:
    padding = rows.new_zeros(-len(rows) % width, *rows.shape[1:])
    return torch.cat((rows, padding)).view(-1, width, *rows.shape[1:])
