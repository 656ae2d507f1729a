"""Reads a LoRA adapter that is served beside its base model, unmerged.

Imports no torch: the gateway uses it too.
"""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize

from triptych.models.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PLAIN_INITIALISATIONS
from triptych.models.digests import DIGEST_LENGTH

SERVE_ALONE = "Serve it by itself, with --model"
# Any other option that is set may make the layers compute something else.
KNOWN_OPTIONS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "ensure_weight_tying", "lora_dropout", "init_lora_weights", "eva_config"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
}
PEFT_PREFIX = "base_model.model."
FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
# Under any version of transformers. A worker checks this against the model's own names.
IN_LANGUAGE_MODEL = re.compile(
    r"(model\.)?(language_model|text_model|layers|embed_tokens|lm_head)\."
)
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # NumPy has no bfloat16


class StoredFloats(NamedTuple):
    """A tensor of an adapter's file."""

    values: NDArray[Any]
    dtype: str  # as safetensors names it

    def widened(self) -> NDArray[np.float32]:
        if self.dtype == "BF16":
            return (self.values.astype(np.uint32) << 16).view(np.float32)
        return self.values.astype(np.float32, copy=False)


class StoredUpdate(NamedTuple):
    """What is added to one linear layer's weight: `scale * b @ a`."""

    a: StoredFloats
    b: StoredFloats
    scale: float


@dataclass
class StoredLora:
    """All that an adapter changes, under the names that it was saved with."""

    updates: dict[str, StoredUpdate] = field(default_factory=dict)  # by module
    replaced: dict[str, StoredFloats] = field(default_factory=dict)  # peft's `modules_to_save`

    @cached_property
    def digest(self) -> str:
        return self._hash([*self.updates, *self.replaced])

    @cached_property
    def encoder_digest(self) -> str:
        names = [name for name in (*self.updates, *self.replaced) if is_of_encoders(name)]
        return self._hash(names) if names else ""

    def _hash(self, names: list[str]) -> str:
        """Users' stores and embedding files hold this, so it may not change."""
        digest = hashlib.sha256()
        for name in sorted(names):
            update = self.updates.get(name)
            digest.update(f"{name} {update.scale.hex() if update else ''}".encode())
            for values, dtype in (update.a, update.b) if update else (self.replaced[name],):
                digest.update(f" {dtype} {values.shape} ".encode())
                digest.update(values.data)
        return digest.hexdigest()[:DIGEST_LENGTH]


def is_of_encoders(name: str) -> bool:
    return not IN_LANGUAGE_MODEL.match(f"{name}.")


def read_lora(config: bytes, weights: bytes) -> StoredLora:
    """Raises `ValueError`, with the reason, for an adapter that cannot be served like this."""
    options, tensors, lora = _read_options(config), _read_tensors(weights), StoredLora()
    for module in dict.fromkeys(found[1] for found in map(FACTOR.fullmatch, tensors) if found):
        a, b = (tensors.pop(f"{module}.lora_{factor}.weight", None) for factor in "AB")
        if not (a and b):
            raise ValueError(f"it lacks one of the two matrices for {module}")
        # An untrained layer, as in a frozen tower, must not cost an adapter the shared embeddings.
        if b.values.any():
            lora.updates[module] = StoredUpdate(a, b, _scale(module, len(a.values), options))
    for name in tensors:
        if "lora_" in name or not (options.get("modules_to_save") and is_of_encoders(name)):
            raise ValueError(f"its {name} is not a linear layer's LoRA. {SERVE_ALONE}")
    lora.replaced = tensors
    return lora


def _read_options(config: bytes) -> dict[str, Any]:
    try:
        options = dict(json.loads(config))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"its {ADAPTER_CONFIG} is not a JSON object: {error}") from None
    if (kind := options.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {kind}, not LORA. {SERVE_ALONE}")
    if others := sorted(name for name in options.keys() - KNOWN_OPTIONS if options[name]):
        raise ValueError(f"it sets {others[0]}. {SERVE_ALONE}")
    if options.get("bias", "none") != "none":
        raise ValueError(f"it trains biases. {SERVE_ALONE}")
    if (start := options.get("init_lora_weights", True)) not in PLAIN_INITIALISATIONS:
        raise ValueError(f"init_lora_weights={start!r} may have changed the base weights")
    return options


def _read_tensors(weights: bytes) -> dict[str, StoredFloats]:
    try:
        stored: dict[str, Any] = dict(deserialize(weights))
    except SafetensorError as error:
        raise ValueError(f"its {ADAPTER_WEIGHTS} is damaged or incomplete: {error}") from None
    if not stored:  # as when a sharded training run saves from the wrong place
        raise ValueError(f"its {ADAPTER_WEIGHTS} holds no weights")
    tensors = {}
    for key, tensor in sorted(stored.items()):
        if not key.startswith(PEFT_PREFIX):
            raise ValueError(f"its weight {key} is not named as peft names them")
        if tensor["dtype"] not in STORAGE or not tensor["data"]:
            raise ValueError(f"its weight {key} is empty, or not in one of {', '.join(STORAGE)}")
        values = np.frombuffer(tensor["data"], STORAGE[tensor["dtype"]]).reshape(tensor["shape"])
        tensors[key.removeprefix(PEFT_PREFIX)] = StoredFloats(values, tensor["dtype"])
    return tensors


def _scale(module: str, rank: int, options: dict[str, Any]) -> float:
    def option(name: str, exceptions: str) -> float:
        for pattern, value in (options.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        return float(options[name])

    try:
        alpha, expected = option("lora_alpha", "alpha_pattern"), option("r", "rank_pattern")
    except (KeyError, TypeError, ValueError, AttributeError, re.error):
        raise ValueError(f"its {ADAPTER_CONFIG} gives no r or lora_alpha for {module}") from None
    if rank != expected:
        raise ValueError(f"{module} has rank {rank}, but its {ADAPTER_CONFIG} says {expected:g}")
    return alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
