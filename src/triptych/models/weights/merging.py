"""Merges a PEFT adapter into a model's weights. peft does the arithmetic."""

import re
import warnings
from dataclasses import fields
from typing import Any

from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftModel, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file
from torch import Tensor, nn

from triptych.models.adapter import Adapter
from triptych.models.weights.names import WeightNames

# A saved key is peft's prefix, a module of the base model, and a tensor of that module's or peft's.
SAVED_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)"
    r"\.(?P<tensor>(?:base_layer\.|token_adapter\.|lora_|hada_|lokr_|ia3_).+|[^.]+)"
)
ADAPTER_TENSOR = re.compile("lora_|hada_|lokr_|ia3_")


def merge_adapter(model: Any, adapter: Adapter, names: WeightNames) -> None:
    """Merge in place, or raise. `model` must be whole, but part of it may be on the meta device."""
    config = _read_config(adapter.options)
    weights = _with_present_names(load_file(adapter.weights_file), config, names)
    tied_weight = model.get_input_embeddings().weight
    with warnings.catch_warnings():
        # They are of the meta device and of tied weights. What matters is checked here.
        warnings.simplefilter("ignore")
        wrapped = PeftModel(model, config)
        _load_every_weight(wrapped, weights)
        _untie_adapted_layers(model, tied_weight)
        wrapped.merge_and_unload()


def _read_config(options: dict[str, Any]) -> Any:
    """peft itself drops an option that it does not know, whatever that would have changed."""
    kind = PEFT_TYPE_TO_CONFIG_MAPPING[options["peft_type"]]
    known = {field.name for field in fields(kind) if field.init}
    if unknown := sorted(name for name in options.keys() - known if options[name]):
        raise ValueError(f"it sets {unknown[0]}, which the installed peft does not know")
    return kind(**{name: options[name] for name in options.keys() & known})


def _with_present_names(
    weights: dict[str, Tensor], config: Any, names: WeightNames
) -> dict[str, Tensor]:
    """Rename what was saved under an older transformers, in the weights and in `config`."""
    renamed, adapted_modules = {}, {}
    for key, tensor in weights.items():
        if not (parts := SAVED_KEY.fullmatch(key)):
            raise ValueError(f"its weight {key} is not named as peft names them")
        module = names.of_module(parts["module"])
        renamed[f"base_model.model.{module}.{parts['tensor']}"] = tensor
        if ADAPTER_TENSOR.match(parts["tensor"]):
            adapted_modules[parts["module"]] = module
    if len(renamed) < len(weights):
        raise ValueError("it holds a weight twice, under an older name and under today's")
    if any(old != new for old, new in adapted_modules.items()):
        _retarget(config, adapted_modules)
    return renamed


def _retarget(config: Any, new_names: dict[str, str]) -> None:
    """Make the config name each module in full, since its patterns were written for old names."""
    config.target_modules = set(new_names.values())
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for option in ("rank_pattern", "alpha_pattern"):
        if values := getattr(config, option, None):
            patterns = {new: get_pattern_key(values, old) for old, new in new_names.items()}
            by_name = {
                re.escape(name): values[pattern]
                for name, pattern in patterns.items()
                if pattern in values
            }
            setattr(config, option, by_name)


def _load_every_weight(wrapped: Any, weights: dict[str, Tensor]) -> None:
    try:
        report = set_peft_model_state_dict(wrapped, weights)
    except KeyError as error:  # of a module in `modules_to_save`
        raise ValueError(f"it lacks the weight {error}") from error
    if strays := sorted(report.unexpected_keys):
        raise ValueError(f"{len(strays)} of its weights fit no layer, such as {strays[0]}")
    # The report also lists the base model's weights, and the second name of each tied one.
    own = {name for name, _ in wrapped.named_parameters() if "default" in name.split(".")}
    if missing := sorted(own.intersection(report.missing_keys)):
        raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")


def _untie_adapted_layers(model: Any, tied_weight: Tensor) -> None:
    """Copy the weight that the embeddings and the head share, or a merge would change both."""
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            layer = module.get_base_layer()
            if getattr(layer, "weight", None) is tied_weight:
                layer.weight = nn.Parameter(tied_weight.detach().clone(), requires_grad=False)
