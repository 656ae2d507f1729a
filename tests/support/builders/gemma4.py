"""Tiny Gemma 4."""

import transformers as hf

from tests.support.builders.parts import TOWER, byte_tokenizer, chat_template, text_config

NAMES = ["image", "boi", "eoi", "audio", "boa", "eoa"]


def gemma4_processor(patch_size, max_soft_tokens, name="Gemma4"):
    markup = ["<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>"]
    named = {f"{name}_token": token for name, token in zip(NAMES, markup, strict=True)}
    return getattr(hf, f"{name}Processor")(
        feature_extractor=getattr(hf, f"{name}AudioFeatureExtractor")(),
        image_processor=getattr(hf, f"{name}ImageProcessor")(
            patch_size=patch_size, max_soft_tokens=max_soft_tokens
        ),
        tokenizer=byte_tokenizer(["<|video|>"], **named),
        video_processor=getattr(hf, f"{name}VideoProcessor")(patch_size=patch_size, num_frames=4),
        chat_template="<s>" + chat_template("<|image|>", video="<|video|>", audio="<|audio|>"),
    )


def gemma4(family):
    """gemma4 is built like the published E2B, and gemma4_moe like the 26B-A4B."""
    processor = gemma4_processor(patch_size=4, max_soft_tokens=140)
    tokenizer = processor.tokenizer
    sliding, full = "sliding_attention", "full_attention"
    text = text_config(tokenizer, head_dim=16, global_head_dim=32, sliding_window=40)
    text |= {"final_logit_softcapping": 3.0, "tie_word_embeddings": False}
    if family == "gemma4":
        text |= {"layer_types": [sliding, sliding, sliding, full, sliding, full]}
        text |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    elif family == "gemma4_shallow":
        text |= {"layer_types": [sliding, full], "hidden_size_per_layer_input": 0}
        audio = None
    else:
        text |= {"layer_types": [sliding, sliding, full], "hidden_size_per_layer_input": 0}
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        text |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
        text |= {"moe_intermediate_size": 32, "use_bidirectional_attention": "vision"}
        audio = None
    vision = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}
    return processor, hf.Gemma4Config(
        text_config=text | {"num_hidden_layers": len(text["layer_types"])},
        vision_config=vision | {"position_embedding_size": 512},
        audio_config=audio,
        video_token_id=processor.video_token_id,
        tie_word_embeddings=False,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in NAMES[:5]},
    )


def gemma4_unified(family):
    processor = gemma4_processor(patch_size=4, max_soft_tokens=140, name="Gemma4Unified")
    tokenizer = processor.tokenizer
    text = text_config(tokenizer, head_dim=16, global_head_dim=32, sliding_window=144)
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    text |= {"final_logit_softcapping": 3.0, "tie_word_embeddings": False}
    return processor, hf.Gemma4UnifiedConfig(
        text_config=text,
        vision_config={"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32},
        audio_config={},
        video_token_id=processor.video_token_id,
        tie_word_embeddings=False,
        initializer_range=0.2,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in NAMES[:5]},
    )
