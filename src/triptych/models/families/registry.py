"""Which models are served. Anything that might answer wrongly is refused at start."""

from typing import Any

from triptych.errors import StartupError
from triptych.models.families.gemma4 import Gemma4
from triptych.models.families.llava import Llava
from triptych.models.families.llava_next import LlavaNext
from triptych.models.families.qwen2_5_vl import Qwen25Vl
from triptych.models.families.qwen3_5 import Qwen35
from triptych.models.families.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from triptych.models.families.smolvlm import SmolVlm
from triptych.models.family import Family

FAMILIES: tuple[type[Family], ...] = (
    SmolVlm,
    Llava,
    LlavaNext,
    Qwen25Vl,
    Qwen3Vl,
    Qwen3VlMoe,
    Qwen35,
    Gemma4,
)

# LLaVA and Idefics3 can wrap any language model, but paged attention covers only these.
LANGUAGE_MODELS = (
    "llama",
    "mistral",
    "qwen2",
    "qwen2_5_vl_text",
    "qwen3_vl_text",
    "qwen3_vl_moe_text",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "gemma4_text",
)
# These scale by the longest sequence in the batch, so one request would change another's answer.
BATCH_DEPENDENT_ROPE = ("dynamic", "longrope")


def family_for(model_type: str | None) -> type[Family]:
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    titles = ", ".join(family.title for family in FAMILIES)
    raise StartupError(f"model type {model_type!r} is not supported. The families are: {titles}")


def sliding_window(attention: Any) -> int:
    """Return the window of a stock attention layer, or 0 if a token sees all that came before."""
    # Qwen sets a window for each layer, and Mistral one for all.
    source = attention.config if attention.config.model_type == "mistral" else attention
    return getattr(source, "sliding_window", None) or 0


def check_servable(config: Any) -> None:
    text = config.text_config
    if text.model_type not in LANGUAGE_MODELS:
        raise StartupError(
            f"language model {text.model_type!r} is not supported, only "
            + ", ".join(LANGUAGE_MODELS)
        )
    if config.vision_config is None:
        raise StartupError("the model has no vision_config, and so cannot read images")
    if config.vision_config.model_type == "pixtral":
        raise StartupError("the Pixtral vision tower is not supported")
    # Gemma has a set of parameters for each type of layer.
    by_layer_type = [each for each in text.rope_parameters.values() if isinstance(each, dict)]
    for parameters in by_layer_type or [text.rope_parameters]:
        if (rope := parameters.get("rope_type")) in BATCH_DEPENDENT_ROPE:
            raise StartupError(f"RoPE scaling {rope!r} is not supported")
