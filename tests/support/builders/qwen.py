"""Tiny models of the Qwen families."""

import transformers as hf

from tests.support.builders.parts import byte_tokenizer, chat_template, text_config

QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 48,
}
QWEN_HYBRID_LAYERS = {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("linear", "linear", "full", "linear", "full")],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}


def qwen(family):
    start, end = "<|vision_start|>", "<|vision_end|>"
    tokenizer = byte_tokenizer(
        [start, end], image_token="<|image_pad|>", video_token="<|video_pad|>"
    )
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 14, "initializer_range": 0.2}
    if family == "qwen2_5_vl":
        prefix, video = (
            "Qwen2_5_VL",
            hf.Qwen2VLVideoProcessor(min_pixels=56 * 56, max_pixels=28 * 28 * 12),
        )
        text = text_config(tokenizer, rope_parameters=rope)
        vision |= {"window_size": 56, "fullatt_block_indexes": [1]}
    else:
        size = {"shortest_edge": 4 * 56 * 56, "longest_edge": 28 * 28 * 96}
        prefix, video = "Qwen3VL", hf.Qwen3VLVideoProcessor(patch_size=14, size=size)
        rope["mrope_interleaved"] = True
        layers = {"head_dim": 16} | (QWEN_EXPERTS if family.endswith("moe") else {})
        vision["num_position_embeddings"] = 64
        if family.startswith("qwen3_5"):
            rope |= {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
            layers |= QWEN_HYBRID_LAYERS
        else:
            vision["deepstack_visual_indexes"] = [0, 1]
        text = text_config(tokenizer, rope_parameters=rope, **layers)
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=hf.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=28 * 28 * 400),
        tokenizer=tokenizer,
        video_processor=video,
        chat_template=chat_template(
            f"{start}<|image_pad|>{end}", video=f"{start}<|video_pad|>{end}"
        ),
    )
    return processor, hf.CONFIG_MAPPING[family](
        text_config=text,
        vision_config=vision,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        vision_start_token_id=tokenizer.convert_tokens_to_ids(start),
        vision_end_token_id=tokenizer.convert_tokens_to_ids(end),
        tie_word_embeddings=family in ("qwen3_vl", "qwen3_5"),
    )


def shallow_qwen3_5(name):
    processor, config = qwen("qwen3_5")
    config.text_config.layer_types = ["linear_attention", "full_attention"]
    config.text_config.num_hidden_layers = 2
    return processor, config
