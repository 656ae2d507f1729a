"""Applies LoRA adapters to transformers' layers, by hooks that last for one pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from triptych.models.weights.lora import LoraAdapter, LowRankUpdate
from triptych.runner.compiling import uncompiled
from triptych.runner.cpu.layers import STORE, STORE_GELU
from triptych.runner.tensors import indices_on

BASE_MODEL = 0  # in place of an adapter's number

# Takes a linear layer's inputs and outputs, and returns other outputs.
Correction = Callable[[Tensor, Tensor], Tensor]


class UpdateStack(NamedTuple):
    """Several adapters' updates of one layer, one below the other, with their scales folded in."""

    rows: Tensor
    owners: Tensor  # the number of each row's adapter
    by_owner: dict[int, Tensor]  # views of `rows`


class AdapterBank:
    """The language model's adapters that are on the device.

    Every token goes through all of them, and what is not its own is masked. That costs a few per
    cent more arithmetic, but the same few launches however many adapters a batch has.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}  # by digest, the least recently used first
        self._new_number = count(1).__next__
        self._stacks: dict[str, UpdateStack] = {}  # by module

    def load(self, adapters: list[LoraAdapter], capacity: int, like: Tensor) -> None:
        """`like` has the device and the type to keep them in."""
        numbers = dict(self._numbers)
        missing = [each for each in adapters if each.digest not in numbers]
        for each in adapters:
            numbers[each.digest] = numbers.pop(each.digest, 0) or self._new_number()
        if missing:
            numbers = dict(list(numbers.items())[-max(capacity, len(adapters)) :])
            arriving = {numbers[each.digest]: each.language for each in missing}
            old, self._stacks, self._numbers = self._stacks, {}, {}  # empty, if memory runs out
            self._stacks = _restacked(old, set(numbers.values()), arriving, like)
        self._numbers = numbers

    @contextmanager
    def applied(
        self, model: Any, adapters: dict[LoraAdapter, list[int]], token_ids: Tensor
    ) -> Iterator[None]:
        """`adapters` must have been loaded, and come with the indices of their tokens."""
        numbers = [BASE_MODEL] * len(token_ids)
        for adapter, tokens in adapters.items():
            for token in tokens:
                numbers[token] = self._numbers[adapter.digest]
        owners = indices_on(token_ids.device, numbers)[:, None]
        changed = {name for adapter in adapters for name in adapter.language}
        unread = dict.fromkeys(changed, owners)

        def correct(name: str, inputs: Tensor, outputs: Tensor) -> Tensor:
            stack, flat = self._stacks[name], inputs.flatten(0, -2)
            # A recurrent layer takes a step's tokens in several calls, in their order.
            own, unread[name] = unread[name].split([len(flat), len(unread[name]) - len(flat)])
            a, b = stack.rows.to(flat.dtype).tensor_split([flat.shape[1]], dim=1)
            low = linear(flat, a).masked_fill_(own != stack.owners, 0)
            return torch.addmm(outputs.flatten(0, -2), low, b).view_as(outputs)

        with uncompiled(), ExitStack() as hooks:
            for name in changed:
                _hook(model.get_submodule(name), partial(correct, name), hooks)
            yield
        if skipped := [name for name, rest in unread.items() if 0 < len(rest) < len(owners)]:
            raise NotImplementedError(
                f"{skipped[0]} takes only some tokens, so it cannot be adapted"
            )


def _restacked(
    old: dict[str, UpdateStack],
    kept: set[int],
    arriving: dict[int, dict[str, LowRankUpdate]],
    like: Tensor,
) -> dict[str, UpdateStack]:
    """It empties `old` as it goes, so that only one layer's stack is ever held twice."""
    stacks = {}
    for name in {*old, *(name for updates in arriving.values() for name in updates)}:
        present = old.pop(name).by_owner if name in old else {}
        parts = {number: rows for number, rows in present.items() if number in kept}
        for number, updates in arriving.items():
            if name in updates:
                parts[number] = scaled_rows(updates[name], like)
        if parts:
            rows, ranks = torch.cat(list(parts.values())), list(map(len, parts.values()))
            owners = [number for number, part in parts.items() for _ in range(len(part))]
            views = dict(zip(parts, rows.split(ranks), strict=True))
            stacks[name] = UpdateStack(rows, indices_on(like.device, owners), views)
    return stacks


def scaled_rows(update: LowRankUpdate, like: Tensor) -> Tensor:
    rows = update.rows.to(like.device, torch.float32, copy=True)
    rows[:, update.inputs :] *= update.scale
    return rows.to(like.dtype)


@contextmanager
def adapted_encoders(model: Any, adapter: LoraAdapter) -> Iterator[None]:
    """Makes the towers and projectors this adapter's, for a whole batch."""
    with uncompiled(), ExitStack() as changes:
        for name, update in adapter.encoder.items():
            _hook(model.get_submodule(name), partial(_add_update, update), changes)
        for name, tensor in adapter.replaced.items():
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            # A linear layer's own weights may be packed or quantised.
            if not (isinstance(module, nn.Linear) or hasattr(module, "packed")):
                own = getattr(module, attribute)
                changes.callback(setattr, own, "data", own.data)
                own.data = tensor.to(own)
            elif attribute == "weight":
                bias = adapter.replaced.get(f"{path}.bias")
                _hook(module, partial(_multiply_afresh, tensor, bias), changes)
        yield


def _add_update(update: LowRankUpdate, inputs: Tensor, outputs: Tensor) -> Tensor:
    a, b = scaled_rows(update, inputs).tensor_split([update.inputs], dim=1)
    return outputs + linear(inputs, a) @ b


def _multiply_afresh(weight: Tensor, bias: Tensor | None, inputs: Tensor, _: Tensor) -> Tensor:
    return linear(inputs, weight.to(inputs), None if bias is None else bias.to(inputs))


def _hook(layer: Any, correct: Correction, undo: ExitStack) -> None:
    """A native layer that applies GELU as it goes must leave that until after the correction."""
    if has_gelu := getattr(layer, "ending", None) == STORE_GELU:
        layer.ending = STORE
        undo.callback(setattr, layer, "ending", STORE_GELU)

    def hook(_: nn.Module, arguments: tuple[Tensor], outputs: Tensor) -> Tensor:
        outputs = correct(arguments[0], outputs)
        return gelu(outputs, approximate="tanh") if has_gelu else outputs

    undo.enter_context(layer.register_forward_hook(hook))
