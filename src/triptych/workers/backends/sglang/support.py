"""Which checkpoints SGLang may serve. It would load some others and answer wrongly."""

from typing import Any

from triptych.errors import StartupError
from triptych.memory.layout import RecurrentState
from triptych.models.checkpoint import Checkpoint
from triptych.models.families.registry import FAMILIES
from triptych.models.weight_files import HOW_TO_MERGE


def check_runs_on_sglang(checkpoint: Checkpoint) -> None:
    text = checkpoint.config.text_config
    if checkpoint.adapter:
        raise StartupError(
            f"cannot use the SGLang back end: {checkpoint.name} is an adapter. {HOW_TO_MERGE}, or "
            "use --backend hf"
        )
    if not checkpoint.family.runs_on_sglang:
        titles = ", ".join(family.title for family in FAMILIES if family.runs_on_sglang)
        problem = f"it serves {titles}, but not {checkpoint.family.title}"
    elif "sliding_attention" in (getattr(text, "layer_types", None) or ()):
        problem = "it would ignore this model's sliding window"
    elif (rope := text.rope_parameters.get("rope_type")) != "default":
        problem = f"RoPE scaling {rope!r} has not been compared with transformers"
    elif getattr(text, "norm_topk_prob", None) is False:
        problem = "it would obey norm_topk_prob=false, which transformers ignores"
    elif hasattr(text, "num_experts") and _deepstack_depth(checkpoint) not in (0, 3):
        problem = "with experts it assumes three deepstack features, as the published models have"
    elif _attention_interval(checkpoint) is None:
        problem = "it needs the layers with full attention to lie at even intervals"
    else:
        return
    raise StartupError(f"cannot use the SGLang back end: {problem}. Use --backend hf")


def config_overrides(checkpoint: Checkpoint) -> dict[str, Any]:
    """Tell SGLang of a recurrent model what it would not read from where transformers saves it."""
    if (interval := _attention_interval(checkpoint)) == 1:
        return {}
    rope = checkpoint.config.text_config.rope_parameters
    text = {
        "full_attention_interval": interval,  # it ignores layer_types
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1.0),
    }
    # Where the config lists no deepstack features, SGLang assumes three.
    return {"text_config": text, "vision_config": {"deepstack_visual_indexes": []}}


def _deepstack_depth(checkpoint: Checkpoint) -> int:
    return checkpoint.family.embedding_shapes.get("deepstack", (0,))[0]


def _attention_interval(checkpoint: Checkpoint) -> int | None:
    """N if every Nth layer has attention and the rest are recurrent, or else None."""
    attends = [not isinstance(each, RecurrentState) for each in checkpoint.family.layer_caches]
    interval = attends.index(True) + 1 if any(attends) else len(attends)
    is_even = attends == [(index + 1) % interval == 0 for index in range(len(attends))]
    return interval if is_even else None
