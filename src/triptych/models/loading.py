"""Loads the encoder or the language model of a transformers model."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from triptych.errors import StartupError
from triptych.models.adapter import Adapter
from triptych.models.checkpoint import Checkpoint
from triptych.models.weight_files import read_headers
from triptych.models.weights.memory import check_fits, check_not_out_of_memory
from triptych.models.weights.names import WeightNames
from triptych.models.weights.quantisation import UNNEEDED_TENSORS, is_quantised, loading_config


def load_encoder(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    dropped = [checkpoint.family.language_path, "lm_head"]
    advice = "Choose a checkpoint whose tower was left unquantised"
    return PartLoader(checkpoint, "vision tower", dropped, advice).load(dtype, device)


def load_language_model(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, attention: str
) -> Any:
    """A pooling model's head gives what is pooled, so every runner serves it like any other."""
    family, pooling = checkpoint.family, checkpoint.pooling
    dropped = [f"model.{name}" for name in family.encoder_modules]
    dropped += ["lm_head"] if checkpoint.task == "embed" else []
    loader = PartLoader(checkpoint, "language model", dropped, "Use --backend sglang")
    by_part = {"text_config": attention} if family.encoder_classes else attention
    model = loader.load(dtype, device, attn_implementation=by_part)
    if pooling and pooling.score_token_ids:
        if type(model.lm_head) is not nn.Linear:
            raise StartupError(f"the head of {checkpoint.name} is quantised. Use --backend sglang")
        model.lm_head = _head(model.lm_head.weight[list(pooling.score_token_ids)])
    elif pooling:
        model.lm_head = _head(torch.eye(family.text_config.hidden_size, dtype=dtype, device=device))
    return model


def _head(weight: torch.Tensor) -> nn.Linear:
    head = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    head.weight = nn.Parameter(weight, requires_grad=False)
    return head


def load_skeleton(checkpoint: Checkpoint) -> Any:
    """Build the HF model with no weights, for its shapes and its methods."""
    config = copy.deepcopy(checkpoint.config)  # a model notes its choice of attention in it
    has_encoders = checkpoint.family.encoder_classes
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if has_encoders else MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        return classes[type(config)](config)


class PartLoader:
    """A loader of the HF model without its `dropped` submodules, which are never allocated.

    `advice` says what to do if this part is quantised in a way that transformers cannot load.
    """

    def __init__(
        self, checkpoint: Checkpoint, part: str, dropped: Iterable[str], advice: str
    ) -> None:
        self._checkpoint = checkpoint
        self._title = f"the {part} of {checkpoint.name}"
        self._dropped = tuple(dropped)
        self._advice = advice
        self._skeleton = load_skeleton(checkpoint)
        self._names = WeightNames(self._skeleton)
        self._stored = {
            name: tensor
            for name, tensor in read_headers(checkpoint.weight_files).items()
            if self._is_kept(self._names.of_weight(name))
        }
        self._is_quantised = any(map(self._is_quantised_tensor, self._stored))

    def load(self, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
        try:
            quantisation = self._quantisation()
            if quantisation and not quantisation.get("dequantize"):
                options["device_map"] = {"": device}  # such layers are built for their device
                needed_bytes = sum(tensor.size_bytes for tensor in self._stored.values())
            else:
                needed_bytes = self._count_parameters() * dtype.itemsize
            check_fits(self._title, needed_bytes, device)
            model = self._from_pretrained(quantisation, dtype=dtype, **options)
            if self._checkpoint.adapter:
                self._merge(model, self._checkpoint.adapter)
            if "device_map" not in options:
                model.to(device)
        except StartupError:
            raise
        except Exception as error:  # safetensors, transformers and quantisers raise many kinds
            check_not_out_of_memory(error, self._title, device)
            if self._is_quantised:
                raise StartupError(
                    f"{self._title} is quantised, and cannot be loaded: {error}. {self._advice}"
                ) from error
            name = self._checkpoint.name
            raise StartupError(f"cannot load the weights of {name}: {error}") from error
        return model.eval().requires_grad_(False)

    def _is_kept(self, name: str) -> bool:
        """Whether a weight is in one of this part's modules, and not in one that no part has."""
        if name.startswith(tuple(f"{path}." for path in self._dropped)):
            return False
        return name in self._names.parameters or self._names.has_module_for(name)

    def _is_quantised_tensor(self, name: str) -> bool:
        parameter = self._names.parameters.get(self._names.of_weight(name))
        has_config = bool(self._checkpoint.quantisation)
        return is_quantised(name, self._stored[name], parameter, has_config)

    def _quantisation(self) -> dict[str, Any]:
        """A plain part of a quantised checkpoint is loaded as plain, and so needs no quantiser."""
        if not self._is_quantised:
            return {}
        return loading_config(self._checkpoint.quantisation, self._stored)

    def _count_parameters(self) -> int:
        parameters = self._skeleton.named_parameters()
        return sum(each.numel() for name, each in parameters if self._is_kept(name))

    def _from_pretrained(self, quantisation: dict[str, Any], **options: Any) -> Any:
        checkpoint = self._checkpoint
        config = copy.deepcopy(checkpoint.config)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        if quantisation:
            config.quantization_config = quantisation
        model, report = self._part_class().from_pretrained(
            checkpoint.weights_folder, config=config, output_loading_info=True, **options
        )
        if missing := sorted(report["missing_keys"]):
            raise StartupError(
                f"{checkpoint.name} lacks {len(missing)} weights, such as {missing[0]}"
            )
        for name in sorted(report["unexpected_keys"]) if quantisation else ():
            is_ours = self._is_kept(self._names.of_weight(name))
            if is_ours and not name.endswith(UNNEEDED_TENSORS):
                raise ValueError(f"transformers would leave out {name}")
        return model

    def _part_class(self) -> Any:
        hf = type(self._skeleton)

        def build(model: Any, config: Any) -> None:
            hf.__init__(model, config)  # on the meta device, so nothing is allocated yet
            self._drop_other_part(model)
            if "lm_head" in self._dropped:
                model.all_tied_weights_keys = {}

        # Under any other name and module, transformers skips the renames that older checkpoints
        # need and leaves weights random without an error.
        return type(hf.__name__, (hf,), {"__init__": build, "__module__": hf.__module__})

    def _drop_other_part(self, model: Any) -> None:
        for path in self._dropped:
            parent, _, name = path.rpartition(".")
            delattr(model.get_submodule(parent), name)

    def _merge(self, model: Any, adapter: Adapter) -> None:
        """The skeleton stands in for the other part, so that all of the adapter is checked."""
        from triptych.models.weights.merging import merge_adapter  # peft takes seconds to import

        refusal = f"cannot merge the adapter {self._checkpoint.name}"
        if getattr(model, "is_quantized", False):
            raise StartupError(
                f"{refusal} into quantised layers. In {adapter.config_file}, set "
                "base_model_name_or_path to the unquantised model"
            )
        for path in self._dropped:
            parent, _, name = path.rpartition(".")
            stand_in = getattr(self._skeleton.get_submodule(parent), name)
            setattr(model.get_submodule(parent), name, stand_in)
        try:
            merge_adapter(model, adapter, self._names)
        except Exception as error:  # peft raises many kinds
            check_not_out_of_memory(error, self._title, torch.device("cpu"))
            raise StartupError(
                f"{refusal} into {adapter.base.name}: {error}. Is that the model that it was "
                "trained on, with a vocabulary of the same size?"
            ) from error
        self._drop_other_part(model)
