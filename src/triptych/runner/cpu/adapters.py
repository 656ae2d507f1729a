"""Tells adapters.h where each adapter's rows lie. It reads them in place, so none is held twice."""

import ctypes
from typing import Any
from weakref import WeakKeyDictionary

import torch

from triptych.models.weights.lora import LoraAdapter
from triptych.runner.cpu.structures import AdaptersStruct, UpdateStruct
from triptych.runner.cpu.weights import PanelFormat
from triptych.runner.tensors import indices_on

# In the order of adapters.h, and grouped as the native step stacks them.
STACKS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
GROUP_TOKENS = 8
CPU = torch.device("cpu")


class NativeAdapters:
    """Each adapter's table of `Update`s, which lasts as long as the adapter."""

    def __init__(self, model: Any) -> None:
        names = {module: name for name, module in model.named_modules()}
        self._first_outputs: dict[str, int] = {}  # each projection's place in its stack
        for layer in model.get_decoder().layers:
            for stack in STACKS:
                first = 0
                for projection in map(layer.get_submodule, stack):
                    self._first_outputs[names[projection]] = first
                    first += getattr(projection, "out_features", 0) or projection.packed.outputs
        self._tables: WeakKeyDictionary[LoraAdapter, Any] = WeakKeyDictionary()

    def for_step(self, adapters: dict[LoraAdapter, list[int]]) -> AdaptersStruct:
        if not adapters:
            return AdaptersStruct()
        groups: list[list[int]] = []
        tokens: list[int] = []
        for adapter, own in adapters.items():
            if adapter not in self._tables:
                self._tables[adapter] = self._table(adapter)
            address, end = ctypes.addressof(self._tables[adapter]), len(tokens) + len(own)
            firsts = range(len(tokens), end, GROUP_TOKENS)
            groups += ([address, first, min(GROUP_TOKENS, end - first)] for first in firsts)
            tokens += own
        return AdaptersStruct(
            groups=indices_on(CPU, groups), tokens=indices_on(CPU, tokens), group_count=len(groups)
        )

    def _table(self, adapter: LoraAdapter) -> Any:
        if others := adapter.language.keys() - self._first_outputs.keys():
            raise NotImplementedError(f"the native step cannot adapt {min(others)}")
        table = (UpdateStruct * len(self._first_outputs))()
        for at, (name, first) in enumerate(self._first_outputs.items()):
            if name in adapter.language:
                rows, inputs, scale = adapter.language[name]
                table[at] = UpdateStruct(
                    rows=rows.data_ptr(),
                    rank=len(rows),
                    outputs=rows.shape[1] - inputs,
                    first_output=first,
                    format=PanelFormat.of(rows.dtype),
                    scale=scale,
                )
        return table
