"""The processors and configs of tiny InternVL checkpoints."""

import transformers as hf

from tests.support.builders.parts import TOWER, byte_tokenizer, chat_template, text_config

DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
LANGUAGE_MODELS = {
    "internvl": {"model_type": "qwen3", "head_dim": 32},
    "internvl_qwen2": {"model_type": "qwen2", "rope_parameters": DYNAMIC_ROPE},
    "internvl_llama": {"model_type": "llama"},
}
# The two published towers differ in these.
SMALL_TOWER = {"attention_bias": True}
LARGE_TOWER = {"norm_type": "rms_norm", "use_qk_norm": True}


def internvl(family):
    tokenizer = byte_tokenizer(
        [],
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    processor = hf.InternVLProcessor(
        image_processor=hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}),
        tokenizer=tokenizer,
        video_processor=hf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=chat_template("<IMG_CONTEXT>\n"),
    )
    tower = TOWER | (LARGE_TOWER if family == "internvl_llama" else SMALL_TOWER)
    return processor, hf.InternVLConfig(
        text_config=text_config(tokenizer, **LANGUAGE_MODELS[family]),
        vision_config=tower | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
