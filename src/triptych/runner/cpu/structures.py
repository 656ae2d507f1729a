"""The structs of linear.h, tower.c, adapters.h and model.h, field for field."""

import ctypes
from typing import Any

from torch import Tensor

# As in model.h.
KEYS_IN_A_PART = 128
PARTIAL_FLOATS = 32  # besides a head's


class TensorStruct(ctypes.Structure):
    """A C struct that takes tensors for its pointers, and keeps alive all that it points into."""

    def __init__(self, **values: Any) -> None:
        self.values = values
        for name, value in values.items():
            if isinstance(value, Tensor):
                values[name] = value.contiguous()
                value = values[name].data_ptr()
            setattr(self, name, value)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class LinearStruct(TensorStruct):
    """linear.h's `Linear`: one linear layer, with its weights packed in panels."""

    _fields_ = (
        *_fields(ctypes.c_void_p, "panels bias"),
        *_fields(ctypes.c_int64, "inputs outputs format panel_bytes"),
    )


class AttentionStruct(TensorStruct):
    """tower.c's `Attention`: that of one layer, for every image of a batch."""

    _fields_ = (
        *_fields(ctypes.c_void_p, "query key value output scratch boundaries"),
        *_fields(ctypes.c_int64, "segments heads size format"),
        ("scale", ctypes.c_float),
    )


class LayerStruct(TensorStruct):
    """model.h's `Layer`: one decoder layer's weights."""

    _fields_ = (
        *_fields(ctypes.c_void_p, "attention_norm mlp_norm query_norm key_norm"),
        *_fields(LinearStruct, "qkv output gate_up down"),
        ("window", ctypes.c_int64),
    )


class ModelStruct(TensorStruct):
    """model.h's `Model`: the weights, the KV pool, and the sizes that no step changes."""

    _fields_ = (
        ("layers", ctypes.POINTER(LayerStruct)),
        ("norm", ctypes.c_void_p),
        ("head", LinearStruct),
        ("cache", ctypes.c_void_p),
        *_fields(ctypes.c_int64, "layer_count block_size heads kv_heads"),
        *_fields(ctypes.c_float, "epsilon scale"),
    )


class UpdateStruct(TensorStruct):
    """adapters.h's `Update`: what one adapter adds to one projection."""

    _fields_ = (
        ("rows", ctypes.c_void_p),
        *_fields(ctypes.c_int64, "rank outputs first_output format"),
        ("scale", ctypes.c_float),
    )


class AdaptersStruct(TensorStruct):
    """adapters.h's `Adapters`. A `TokenGroup` is a row of three 64-bit numbers."""

    _fields_ = (*_fields(ctypes.c_void_p, "groups tokens"), ("group_count", ctypes.c_int64))


class StepStruct(TensorStruct):
    """model.h's `Step`: one batch's inputs, scratch buffers and logits."""

    _fields_ = (
        *_fields(ctypes.c_void_p, "hidden cos sin deepstack"),
        *_fields(ctypes.c_void_p, "slots block_tables query_starts context_ends"),
        *_fields(ctypes.c_void_p, "image_indices logit_indices narrow prepared wide"),
        *_fields(ctypes.c_void_p, "partials partial_starts logits"),
        *_fields(ctypes.c_int64, "tokens sequences table_width"),
        *_fields(ctypes.c_int64, "image_tokens deepstack_depth logit_count drafting"),
        ("adapters", AdaptersStruct),
    )
