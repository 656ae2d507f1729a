"""Which models are served. Anything that might answer wrongly is refused at start."""

from typing import Any

from triptych.errors import StartupError
from triptych.models.families.deepseek_ocr2 import DeepseekOcr2
from triptych.models.families.gemma4 import Gemma4
from triptych.models.families.gemma4_unified import Gemma4Unified
from triptych.models.families.glm_ocr import GlmOcr
from triptych.models.families.internvl import InternVl
from triptych.models.families.lighton_ocr import LightOnOcr
from triptych.models.families.llava import Llava
from triptych.models.families.llava_next import LlavaNext
from triptych.models.families.mistral3 import Mistral3
from triptych.models.families.paddleocr_vl import PaddleOcrVl
from triptych.models.families.qwen2_5_vl import Qwen25Vl
from triptych.models.families.qwen3_5 import Qwen35
from triptych.models.families.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from triptych.models.families.smolvlm import SmolVlm
from triptych.models.families.text import Qwen35Text, TextOnly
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
    Gemma4Unified,
    PaddleOcrVl,
    GlmOcr,
    InternVl,
    Mistral3,
    LightOnOcr,
    DeepseekOcr2,
    TextOnly,
    Qwen35Text,
)

# LLaVA and Idefics3 can wrap any language model, but paged attention covers only these.
LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen2_5_vl_text", "qwen3_vl_text")
# Those that one model of ours runs on SGLang, in any family, and the scaling compared there.
PLAIN_DECODERS = ("llama", "mistral", "ministral3", "qwen2", "qwen3")
# Those on which SGLang's own LoRA layers have been compared with peft.
LORA_ON_SGLANG = (*PLAIN_DECODERS, "qwen2_5_vl_text", "qwen3_vl_text")
SCALED_ROPE_ON_SGLANG = {"ministral3": "yarn", "llama": "llama3"}
# These scale by the longest sequence in the batch, so one request would change another's answer.
BATCH_DEPENDENT_ROPE = ("dynamic", "longrope")


def family_for(model_type: str | None) -> type[Family]:
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    if model_type == "internvl_chat":
        raise StartupError(
            "this InternVL checkpoint needs its makers' own code. Serve its copy in transformers' "
            "format, whose name ends in -hf or -HF"
        )
    titles = ", ".join(family.title for family in FAMILIES)
    raise StartupError(f"model type {model_type!r} is not supported. The families are: {titles}")


def sliding_window(attention: Any) -> int:
    """Return the window of an HF attention layer, or 0 if a token sees all that came before."""
    # Qwen sets a window for each layer, and Mistral one for all.
    source = attention.config if attention.config.model_type == "mistral" else attention
    return getattr(source, "sliding_window", None) or 0


def check_servable(config: Any) -> None:
    family, text = family_for(config.model_type), config.get_text_config()
    language_models = family.language_models or LANGUAGE_MODELS
    if text.model_type not in language_models:
        raise StartupError(
            f"language model {text.model_type!r} is not supported, only "
            + ", ".join(language_models)
        )
    for option in family.refused_options:
        if getattr(text, option, None):
            raise StartupError(f"{option} is not supported with {family.title}")
    if family.encoder_classes:
        _check_tower(config, family)
    elif not architecture_of(config).endswith(("ForCausalLM", "Model")):
        # It would load as a language model, with its embeddings for a head.
        raise StartupError(f"{architecture_of(config)} has a head that is not supported")
    # Gemma has a set of parameters for each type of layer.
    by_layer_type = [each for each in text.rope_parameters.values() if isinstance(each, dict)]
    for parameters in by_layer_type or [text.rope_parameters]:
        rope = parameters.get("rope_type")
        if rope in BATCH_DEPENDENT_ROPE and not (rope == "dynamic" and family.serves_dynamic_rope):
            raise StartupError(f"RoPE scaling {rope!r} is not supported")


def architecture_of(config: Any) -> str:
    return str((config.architectures or ["ForCausalLM"])[0])


def _check_tower(config: Any, family: type[Family]) -> None:
    if config.vision_config is None:
        raise StartupError("the model has no vision_config, and so cannot read images")
    tower = config.vision_config.model_type
    if (tower == "pixtral") != (family in (Mistral3, LightOnOcr)):
        raise StartupError(f"the {tower} vision tower is not supported with {family.title}")
