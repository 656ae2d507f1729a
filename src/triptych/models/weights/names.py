"""Translates the names that weights were saved under into those of today's transformers."""

from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)


class WeightNames:
    """The renames that `from_pretrained` applies to a whole model's stored weights."""

    def __init__(self, skeleton: Any) -> None:
        conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._prefix = skeleton.base_model_prefix
        self._modules = dict(skeleton.named_modules())
        self.parameters: dict[str, Any] = skeleton.state_dict()

    def of_weight(self, stored: str) -> str:
        """The parameter that a stored tensor goes into, alone or stacked with others.

        A tensor that the plain model lacks, such as a scale, gets its module's present name.
        """
        name, _ = rename_source_key(
            stored, self._renamings, self._converters, self._prefix, self.parameters
        )
        if name in self.parameters:
            return str(name)
        module, _, last = stored.rpartition(".")
        return stored if stored in self.parameters else f"{self.of_module(module)}.{last}"

    def was_saved_untransposed(self, stored: str, shape: tuple[int, ...]) -> bool:
        """Whether a tensor has its parameter's shape, though its makers swap two of its axes."""
        parameter = self.parameters.get(stored)
        return (
            parameter is not None
            and parameter.shape == shape
            and any(
                converter.rename_source_key(stored)[1]
                for converter in self._converters
                if any(isinstance(operation, Transpose) for operation in converter.operations)
            )
        )

    def has_module_for(self, name: str) -> bool:
        """Whether a tensor lies within the model.

        Those for drafting tokens do not: they are a module of their own, or a layer past the last.
        """
        parts = name.split(".")
        paths = [".".join(parts[:count]) for count in range(1, len(parts))]
        found = [path for path in paths if path in self._modules and path != self._prefix]
        return bool(found) and not isinstance(self._modules[found[-1]], nn.ModuleList)

    def of_module(self, stored: str) -> str:
        if stored in self._modules:
            return stored
        # With a dot at the end, because some patterns have one.
        renamed, _ = rename_source_key(f"{stored}.", self._renamings, [])
        name: str = renamed.removesuffix(".")
        has_lost_prefix = name.partition(".")[0] not in self._modules
        return f"{self._prefix}.{name}" if has_lost_prefix else name
