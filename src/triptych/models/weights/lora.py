"""Checks a LoRA adapter against the model, and lays it out as a worker holds it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from triptych.models.family import Family
from triptych.models.lora import SERVE_ALONE, StoredFloats, StoredLora, StoredUpdate, is_of_encoders
from triptych.models.weights.names import WeightNames


class LowRankUpdate(NamedTuple):
    """One linear layer's, in the type that it was saved in."""

    rows: Tensor  # [rank, inputs + outputs]: a row of A, and then a column of B
    inputs: int
    scale: float


@dataclass(eq=False)
class LoraAdapter:
    """An adapter in host memory, by today's names. It lasts as long as any request holds it."""

    digest: str
    encoder_digest: str
    language: dict[str, LowRankUpdate] = field(default_factory=dict)  # by module
    encoder: dict[str, LowRankUpdate] = field(default_factory=dict)
    replaced: dict[str, Tensor] = field(default_factory=dict)  # the encoders' parameters


class LoraFitter:
    """Fits adapters to one model, or raises `ValueError`.

    It computes with NumPy, since torch would start a second team of threads beside the model's.
    """

    def __init__(self, skeleton: Any, family: Family, dtype: torch.dtype) -> None:
        self._names = WeightNames(skeleton)
        self._modules = dict(skeleton.named_modules())
        self._family = family
        self._largest = torch.finfo(dtype).max

    def fit(self, lora: StoredLora) -> LoraAdapter:
        adapter = LoraAdapter(lora.digest, lora.encoder_digest)
        for stored, update in lora.updates.items():
            name = self._names.of_module(stored)
            part = adapter.encoder if self._is_of_encoders(stored, name) else adapter.language
            if name in part:
                raise ValueError(f"it holds {name} twice, under an older name and under today's")
            part[name] = self._fit_update(name, update)
        for stored, tensor in lora.replaced.items():
            name = self._names.of_weight(stored)
            if getattr(self._names.parameters.get(name), "shape", None) != tensor.values.shape:
                raise ValueError(f"its weight {stored} fits no layer of this model")
            self._is_of_encoders(stored, name)
            siblings = self._modules[name.rpartition(".")[0]].named_parameters(recurse=False)
            if any(
                f"{stored.rpartition('.')[0]}.{own}" not in lora.replaced for own, _ in siblings
            ):
                raise ValueError(f"it replaces {name}, but not the rest of that layer")
            self._check_finite(name, tensor, 1)
            adapter.replaced[name] = _as_tensor(tensor)
        return adapter

    def _is_of_encoders(self, stored: str, name: str) -> bool:
        """The gateway has decided this by the stored name, and keyed the embeddings by it."""
        in_decoder = name.startswith(f"{self._family.language_path}.")
        if name not in self._modules and name not in self._names.parameters:
            raise ValueError(f"its {stored} fits no layer. Was it trained on this model?")
        if is_of_encoders(stored) and self._family.is_of_an_encoder(name):
            return True
        if is_of_encoders(stored) or not in_decoder or ".experts." in name:
            raise ValueError(f"it changes {name}, which all requests share. {SERVE_ALONE}")
        return False

    def _fit_update(self, name: str, update: StoredUpdate) -> LowRankUpdate:
        a, b, scale = update
        layer, rank = self._modules.get(name), len(a.values)
        if not isinstance(layer, nn.Linear):
            raise ValueError(f"it changes {name}, which is not a linear layer. {SERVE_ALONE}")
        shapes = a.values.shape, b.values.shape
        if shapes != ((rank, layer.in_features), (layer.out_features, rank)):
            raise ValueError(
                f"its matrices for {name} have the shapes {shapes}, but the layer has "
                f"{layer.in_features} inputs and {layer.out_features} outputs. Was it trained on "
                "this model?"
            )
        self._check_finite(name, a, 1)
        self._check_finite(name, b, scale)
        if a.dtype != b.dtype:
            a, b = (StoredFloats(each.widened(), "F32") for each in (a, b))
        rows = np.ascontiguousarray(np.concatenate([a.values, b.values.T], axis=1))
        return LowRankUpdate(_as_tensor(StoredFloats(rows, a.dtype)), layer.in_features, scale)

    def _check_finite(self, name: str, tensor: StoredFloats, scale: float) -> None:
        """In a shared product, an infinity would spoil other adapters' answers too."""
        if not float(np.abs(tensor.widened()).max()) * abs(scale) <= self._largest:
            raise ValueError(f"its weights for {name} are not finite in the model's type")


def _as_tensor(stored: StoredFloats) -> Tensor:
    tensor = torch.from_numpy(stored.values)
    return tensor.view(torch.bfloat16) if stored.dtype == "BF16" else tensor
