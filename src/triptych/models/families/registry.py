"""Which models are served. Anything that might answer wrongly is refused at start."""

from typing import Any

from triptych.errors import StartupError
from triptych.models.families.llava import Llava
from triptych.models.families.llava_next import LlavaNext
from triptych.models.families.qwen2_5_vl import Qwen25Vl
from triptych.models.families.qwen3_vl import Qwen3Vl
from triptych.models.families.smolvlm import SmolVlm
from triptych.models.family import Family

FAMILIES: tuple[type[Family], ...] = (SmolVlm, Llava, LlavaNext, Qwen25Vl, Qwen3Vl)

# LLaVA and Idefics3 can wrap any language model, but paged attention covers only these.
LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen2_5_vl_text", "qwen3_vl_text")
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
    if config.vision_config.model_type == "pixtral":
        raise StartupError("the Pixtral vision tower is not supported")
    if (rope := text.rope_parameters.get("rope_type")) in BATCH_DEPENDENT_ROPE:
        raise StartupError(f"RoPE scaling {rope!r} is not supported")
