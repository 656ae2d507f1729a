"""Which checkpoints SGLang may serve. It would load some others and answer wrongly."""

import math
from typing import Any

from triptych.errors import StartupError
from triptych.memory.layout import RecurrentState
from triptych.models.checkpoint import Checkpoint
from triptych.models.families.registry import LORA_ON_SGLANG, PLAIN_DECODERS, SCALED_ROPE_ON_SGLANG
from triptych.models.weight_files import read_headers
from triptych.workers.backends.sglang.arguments import PLAIN_DECODER


def check_runs_on_sglang(checkpoint: Checkpoint, with_adapters: bool = False) -> None:
    if problem := sglang_problem(checkpoint, with_adapters):
        raise StartupError(f"cannot use the SGLang back end: {problem}. Use --backend hf")


def sglang_problem(checkpoint: Checkpoint, with_adapters: bool = False) -> str:
    """Why SGLang may not serve a checkpoint, by its config; empty if it may."""
    family, text = checkpoint.family, checkpoint.family.text_config
    layout = family.cache_layout(1, 2)
    has_experts = bool(getattr(text, "num_experts", None))
    if not (family.runs_on_sglang or _is_plain(checkpoint)):
        return f"it has not been compared with transformers on {family.title}"
    if with_adapters and text.model_type not in LORA_ON_SGLANG:
        return f"its adapters by request have not been compared with peft on {family.title}"
    if getattr(text, "is_causal", True) is False:
        return "it would ignore is_causal=false"
    if checkpoint.pooling and checkpoint.pooling.is_mean:
        return "it would lose part of the mean of a prompt that it reads in chunks"
    if checkpoint.adapter and checkpoint.pooling:
        return "an adapter is not merged into a pooling model for it"
    if checkpoint.adapter and has_experts:
        return "an adapter is not merged into experts for it"
    if checkpoint.quantisation and _is_plain(checkpoint) and family.encoder_classes:
        return f"it cannot tell which of {family.title}'s layers are quantised"
    if layout.bidirectional_tokens:
        return (
            "an image's tokens would stop seeing each other at a chunk's or a cached prefix's end"
        )
    if has_experts and layout.window:
        return f"it has not been compared with transformers on {family.title} with experts"
    if _has_window(text) and not layout.window:
        return "it would ignore this model's sliding window"
    if rope := _uncompared_rope(checkpoint):
        return f"RoPE scaling {rope!r} has not been compared with transformers"
    if getattr(text, "norm_topk_prob", None) is False:
        return "it would obey norm_topk_prob=false, which transformers ignores"
    if has_experts and _deepstack_depth(checkpoint) not in (0, 3):
        return "with experts it assumes three deepstack features, as the published models have"
    if _attention_interval(checkpoint) is None:
        return "it needs the layers with full attention to lie at even intervals"
    return ""


def config_overrides(checkpoint: Checkpoint, skeleton: Any) -> dict[str, Any]:
    """Tell SGLang what it would not read, or read otherwise than transformers does."""
    rope = checkpoint.family.text_config.rope_parameters
    tying = {"tie_word_embeddings": not stores_its_head(checkpoint)}
    text: dict[str, Any] = tying | checkpoint.family.sglang_config
    text["partial_rotary_factor"] = rope.get("partial_rotary_factor", 1.0)
    if not checkpoint.family.encoder_classes:  # it would take a bare model for its own embedder
        return tying | {"architectures": [type(skeleton).__name__]}
    if _is_plain(checkpoint):
        if rope["rope_type"] == "dynamic":  # in transformers it begins only past the context
            text["rope_parameters"] = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        if original := rope.get("original_max_position_embeddings"):  # for Ministral 3's queries
            text["original_max_position_embeddings"] = original
        return {"architectures": [PLAIN_DECODER], "text_config": text}
    if (interval := _attention_interval(checkpoint)) == 1:
        return text | {"text_config": text}  # some of its models read the top level
    text["full_attention_interval"] = interval  # it ignores layer_types
    # Where the config lists no deepstack features, SGLang assumes three.
    return tying | {"text_config": text, "vision_config": {"deepstack_visual_indexes": []}}


def stores_its_head(checkpoint: Checkpoint) -> bool:
    return any("lm_head." in name for name in read_headers(checkpoint.weight_files))


def _is_plain(checkpoint: Checkpoint) -> bool:
    return checkpoint.family.text_config.model_type in PLAIN_DECODERS


def _has_window(text: Any) -> bool:
    if layer_types := getattr(text, "layer_types", None):
        return "sliding_attention" in layer_types
    window = getattr(text, "sliding_window", None) or math.inf
    return bool(window < text.max_position_embeddings)


def _uncompared_rope(checkpoint: Checkpoint) -> str:
    text = checkpoint.family.text_config
    rope: str = text.rope_parameters.get("rope_type", "default")  # Gemma's are by type of layer
    is_compared = rope in ("default", "dynamic", SCALED_ROPE_ON_SGLANG.get(text.model_type))
    return "" if is_compared else rope


def _deepstack_depth(checkpoint: Checkpoint) -> int:
    return checkpoint.family.embedding_shapes.get("deepstack", (0,))[0]


def _attention_interval(checkpoint: Checkpoint) -> int | None:
    """N if every Nth layer has attention and the rest are recurrent, or else None."""
    attends = [not isinstance(each, RecurrentState) for each in checkpoint.family.layer_caches]
    interval = attends.index(True) + 1 if any(attends) else len(attends)
    is_even = attends == [(index + 1) % interval == 0 for index in range(len(attends))]
    return interval if is_even else None
