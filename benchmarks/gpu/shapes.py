"""Published models' shapes, each with a processor that needs no download."""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers as hf

from tests.support.builders.gemma4 import gemma4_processor
from tests.support.builders.parts import byte_tokenizer, chat_template

VISION_START, VISION_END, IMAGE = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"
MOST_IMAGE_TOKENS = 16_384


def _layers(count: int, hidden: int, mlp: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": count,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _experts(count: int, mlp: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": mlp}


def _rope(theta: float, sections: list[int], **others: Any) -> dict[str, Any]:
    parameters = {"rope_type": "default", "rope_theta": theta, "mrope_section": sections}
    return {"rope_parameters": parameters | others, "max_position_embeddings": 128_000}


QWEN2_5 = {"vocab_size": 152_064, "rms_norm_eps": 1e-6} | _rope(1e6, [16, 24, 24])
QWEN3 = {"vocab_size": 151_936, "head_dim": 128} | _rope(5e6, [24, 20, 20], mrope_interleaved=True)
QWEN3_5 = {"vocab_size": 248_320, "head_dim": 256, "linear_num_value_heads": 32}
QWEN3_5 |= _rope(1e7, [11, 11, 10], mrope_interleaved=True, partial_rotary_factor=0.25)
QWEN2_5_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "patch_size": 14}
QWEN3_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}


def _qwen(model_type: str, text: dict[str, Any], layers: int | None) -> tuple[Any, Any]:
    is_older = model_type == "qwen2_5_vl"
    tower: dict[str, Any] = {**(QWEN2_5_TOWER if is_older else QWEN3_TOWER), "num_heads": 16}
    tower |= {"out_hidden_size": text["hidden_size"], "depth": layers or tower["depth"]}
    text = text | {"num_hidden_layers": layers or text["num_hidden_layers"]}
    if is_older:
        tower["fullatt_block_indexes"] = list(range(7, tower["depth"], 8))
    elif model_type.startswith("qwen3_vl"):
        tower["deepstack_visual_indexes"] = list(range(8, tower["depth"], 8))
    # Filled up with words, so that whatever token the model draws makes text, as a real one does.
    make_tokenizer = partial(
        byte_tokenizer, [VISION_START, VISION_END], image_token=IMAGE, video_token="<|video_pad|>"
    )
    tokenizer = make_tokenizer(words=text["vocab_size"] - len(make_tokenizer()))
    token_pixels = (2 * tower["patch_size"]) ** 2
    processor = (hf.Qwen2_5_VLProcessor if is_older else hf.Qwen3VLProcessor)(
        image_processor=hf.Qwen2VLImageProcessor(
            patch_size=tower["patch_size"],
            min_pixels=4 * token_pixels,
            max_pixels=MOST_IMAGE_TOKENS * token_pixels,
        ),
        video_processor=(hf.Qwen2VLVideoProcessor if is_older else hf.Qwen3VLVideoProcessor)(),
        tokenizer=tokenizer,
        chat_template=chat_template(VISION_START + IMAGE + VISION_END),
    )
    return processor, hf.CONFIG_MAPPING[model_type](
        text_config=text | {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id},
        vision_config=tower,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        vision_start_token_id=tokenizer.convert_tokens_to_ids(VISION_START),
        vision_end_token_id=tokenizer.convert_tokens_to_ids(VISION_END),
        tie_word_embeddings=False,
    )


def _gemma(text: dict[str, Any], tower: dict[str, Any], layers: int | None) -> tuple[Any, Any]:
    cut = {"num_hidden_layers": layers} if layers else {}
    text = text | {"final_logit_softcapping": 30.0} | cut
    config = hf.Gemma4Config(text_config=text, vision_config=tower | cut, audio_config=None)
    return gemma4_processor(patch_size=16, max_soft_tokens=280), config


# Each takes a number of layers to cut the model down to, and returns a processor and a config.
SHAPES: dict[str, Callable[[int | None], tuple[Any, Any]]] = {
    "Qwen2.5-VL-7B": partial(_qwen, "qwen2_5_vl", QWEN2_5 | _layers(28, 3584, 18_944, 28, 4)),
    "Qwen3-VL-8B": partial(_qwen, "qwen3_vl", QWEN3 | _layers(36, 4096, 12_288, 32, 8)),
    "Qwen3.5-9B": partial(_qwen, "qwen3_5", QWEN3_5 | _layers(32, 4096, 12_288, 16, 4)),
    "Qwen3-VL-30B-A3B": partial(
        _qwen, "qwen3_vl_moe", QWEN3 | _layers(48, 2048, 6144, 32, 4) | _experts(128, 768)
    ),
    "Qwen3.5-35B-A3B": partial(
        _qwen, "qwen3_5_moe", QWEN3_5 | _layers(40, 2048, 512, 16, 2) | _experts(256, 512)
    ),
    "Gemma-4-31B": partial(
        _gemma,
        _layers(60, 5376, 21_504, 32, 16)
        | {"sliding_window": 1024, "attention_k_eq_v": True, "num_global_key_value_heads": 4}
        | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        _layers(27, 1152, 4304, 16, 16) | {"head_dim": 72, "standardize": True},
    ),
    "Gemma-4-E4B": partial(
        _gemma,
        _layers(42, 2560, 10_240, 8, 2) | {"sliding_window": 512, "num_kv_shared_layers": 18},
        _layers(16, 768, 3072, 12, 12) | {"head_dim": 64, "use_clipped_linears": True},
    ),
}
