"""What each operation costs: a launch, the bytes that it reads and writes, and perhaps a wait."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.floors import experts_share

NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}
GATHERS = {"index", "index_select", "embedding", "gather"}  # they read only what they return
SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_"}


@dataclass
class Tally:
    """The costs so far. A call into a library, such as a sort, is one launch."""

    context: int = 0  # tokens behind each sequence, which the device's tensors do not tell
    chosen_experts: int = 1  # by each token
    launches: Counter[str] = field(default_factory=Counter)
    bytes_moved: float = 0
    bytes_uploaded: int = 0
    waits: int = 0

    def pinned(self, tensor: Tensor) -> Tensor:
        copy: Any = tensor.clone()
        copy.is_said_to_be_pinned = True
        return copy  # type: ignore[no-any-return]

    def add_operation(self, operation: Any, arguments: Any, options: Any, result: Any) -> None:
        name = operation.overloadpacket.__name__
        inputs, outputs = _tensors((arguments, options)), _tensors(result)
        if operation.is_view or name in NO_LAUNCH or not any(each.numel() for each in outputs):
            return
        from_host = [each for each in inputs if not each.is_cuda and each.ndim]
        self.bytes_uploaded += sum(each.nbytes for each in from_host)
        is_pageable = not all(hasattr(each, "is_said_to_be_pinned") for each in from_host)
        self.waits += is_pageable or not outputs[0].is_cuda
        self.launches[name] += 1
        if name in GATHERS:
            self.bytes_moved += 2 * _bytes(outputs) + _bytes(inputs[1:])
        elif name in SCATTERS:
            self.bytes_moved += _bytes(inputs[1:]) + _bytes(inputs[-1:])
        elif name == "_grouped_mm":
            rows, weights = inputs[:2]
            share = experts_share(
                len(weights), self.chosen_experts, len(rows) // self.chosen_experts
            )
            self.bytes_moved += share * weights.nbytes + _bytes([rows, *outputs])
        else:
            self.bytes_moved += _bytes(inputs) + (0 if "out" in options else _bytes(outputs))

    def add_kernel(self, name: str, arguments: Any, options: dict[str, Any]) -> None:
        """A Triton kernel touches all of each tensor that it is given, unless that is a pool."""
        tensors = _tensors((arguments, options))
        if "block_stride" in options:  # our attention
            name, cache, tables = "attention", arguments[3], arguments[4]
            keys = min(self.context, options["window"] or self.context)
            self.bytes_moved += len(tables) * keys * cache.shape[2:].numel() * cache.itemsize
            tensors = [each for each in tensors if each is not cache and each is not tables]
        elif (indices := options.get("ssm_state_indices")) is not None:  # fla's, for answers
            name, states = "delta rule", options["h0"]
            self.bytes_moved += 2 * len(indices) * states.shape[1:].numel() * states.itemsize
            tensors = [each for each in tensors if each is not states]
        self.launches[name or "another Triton kernel"] += 1
        self.bytes_moved += _bytes(tensors)


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _bytes(tensors: Iterable[Tensor]) -> int:
    """A broadcast axis is read once."""
    return sum(
        each.itemsize
        * torch.Size(
            size for size, step in zip(each.shape, each.stride(), strict=True) if step
        ).numel()
        for each in tensors
    )
