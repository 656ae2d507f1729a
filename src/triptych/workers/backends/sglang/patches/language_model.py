"""Has SGLang load only the language model's weights, with any adapter merged into them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.families.registry import architecture_of
from triptych.models.loading import load_language_model, load_skeleton
from triptych.models.weights.names import WeightNames
from triptych.workers.backends.sglang.patches import wrap
from triptych.workers.backends.sglang.support import stores_its_head

Weights = Iterable[tuple[str, Tensor]]

# By their names in SGLang's models.
TOWERS = ("visual", "mlp_AR", "vision_tower", "embed_vision", "audio_tower", "embed_audio")


def load_only_the_language_model(checkpoint: Checkpoint, model_path: str) -> None:
    """Call this in the scheduler's process."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    wrap(DefaultModelLoader, "construct_model", _without_towers)
    wrap(DefaultModelLoader, "_get_all_weights", partial(_weights_of, checkpoint, model_path))


def _without_towers(construct: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Each stays as an empty shell, since the model still reads its settings."""
    model = construct(*arguments, **options)
    for tower in filter(None, (getattr(model, name, None) for name in TOWERS)):
        for members in (tower._modules, tower._parameters, tower._buffers):
            members.clear()
    return model


def _weights_of(
    checkpoint: Checkpoint,
    model_path: str,
    read: Callable[..., Weights],
    loader: Any,
    config: Any,
    model: Any,
) -> Weights:
    is_ours = config.model_path == model_path  # and not a model for drafts
    return language_weights(checkpoint) if is_ours else read(loader, config, model)


def language_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """From the files that transformers reads. SGLang would add any others in the folder."""
    names = WeightNames(load_skeleton(checkpoint))
    merged = _merged_weights(checkpoint) if checkpoint.adapter else {}
    is_bare = architecture_of(checkpoint.config).endswith("Model")
    for path in checkpoint.weight_files:
        with safe_open(path, "pt") as file:
            for stored in file.offset_keys():
                if checkpoint.family.is_of_an_encoder(name := names.of_weight(stored)):
                    continue
                tensor = merged[name] if name in merged else file.get_tensor(stored)
                tensor = tensor.mT if names.was_saved_untransposed(stored, tensor.shape) else tensor
                # An embedding model is often saved bare, without the prefix that SGLang expects.
                yield name if name == f"model.{stored}" and is_bare else stored, tensor


def _merged_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """By the same code as on the HF back end, in host memory."""
    dtype = torch.get_default_dtype()  # SGLang sets it to the model's while it loads
    with torch.device("cpu"):
        model = load_language_model(checkpoint, dtype, torch.device("cpu"), "sdpa")
    head, table = model.lm_head.weight, model.get_input_embeddings().weight
    if not stores_its_head(checkpoint) and not head.equal(table):
        raise StartupError("the adapter unties the model's head, and so needs --backend hf")
    return dict(model.state_dict())
