"""Which checkpoints SGLang may serve. It would load some others and answer wrongly."""

import math
from typing import Any

from safetensors import safe_open

from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.families.registry import FAMILIES
from triptych.models.weight_files import HOW_TO_MERGE, INDEX_FILE, shards_in


def check_runs_on_sglang(checkpoint: Checkpoint) -> None:
    text = checkpoint.config.text_config
    if checkpoint.adapter:
        raise StartupError(
            f"cannot use the SGLang back end: {checkpoint.name} is an adapter. {HOW_TO_MERGE}, or "
            "use --backend hf"
        )
    if not checkpoint.family.runs_on_sglang:
        titles = " and ".join(family.title for family in FAMILIES if family.runs_on_sglang)
        problem = f"it serves {titles}, not {checkpoint.family.title}"
    elif "sliding_attention" in (getattr(text, "layer_types", None) or ()):
        problem = "it would ignore this model's sliding window"
    elif (rope := text.rope_parameters.get("rope_type")) != "default":
        problem = f"RoPE scaling {rope!r} has not been compared with transformers"
    else:
        return
    raise StartupError(f"cannot use the SGLang back end: {problem}. Use --backend hf")


def check_weights_are_whole(checkpoint: Checkpoint, skeleton: Any) -> None:
    """Refuse a checkpoint that lacks weights, which SGLang would leave uninitialised.

    Their names vary by release, so this counts parameters instead.
    """
    _check_loads_same_files(checkpoint)
    files: list[Any] = [safe_open(path, "numpy") for path in checkpoint.weight_files]
    shapes = [file.get_slice(key).get_shape() for file in files for key in file.offset_keys()]
    stored = sum(map(math.prod, shapes))
    needed = skeleton.num_parameters()
    if stored < needed:
        raise StartupError(f"{checkpoint.name} lacks {needed - stored} of its {needed} parameters")


def _check_loads_same_files(checkpoint: Checkpoint) -> None:
    """SGLang loads the files in the index, or every file if there is no index."""
    folder = checkpoint.weight_files[0].parent
    index = folder / INDEX_FILE
    loaded = shards_in(folder, index) if index.exists() else checkpoint.unused_weight_files
    if strays := sorted(set(loaded) - set(checkpoint.weight_files)):
        raise StartupError(
            f"cannot use the SGLang back end: it would load {strays[0]}, which transformers would "
            "ignore. Remove what is left of other saves from the folder, or use --backend hf"
        )
