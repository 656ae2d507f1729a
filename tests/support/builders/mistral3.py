"""The processors and configs of tiny Mistral 3 checkpoints."""

import transformers as hf

from tests.support.builders.parts import (
    CONTEXT_TOKENS,
    TOWER,
    byte_tokenizer,
    chat_template,
    text_config,
)

# Queries are scaled from this position on. As published, it lies past the self-test's prompts.
SCALED_FROM = 80
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": CONTEXT_TOKENS / SCALED_FROM,
    "original_max_position_embeddings": SCALED_FROM,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
LANGUAGE_MODELS = {
    "mistral3": {"model_type": "ministral3", "rope_parameters": YARN},
    "mistral3_mistral": {"model_type": "mistral", "sliding_window": None},
}


def mistral3(family):
    tokenizer = byte_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], adds_bos=True)
    processor = hf.PixtralProcessor(
        image_processor=hf.PixtralImageProcessor(size={"longest_edge": 560}, patch_size=14),
        tokenizer=tokenizer,
        patch_size=14,
        spatial_merge_size=2,
        chat_template="<s>" + chat_template("[IMG]"),
    )
    return processor, hf.Mistral3Config(
        text_config=text_config(tokenizer, head_dim=32, **LANGUAGE_MODELS[family]),
        vision_config=TOWER | {"model_type": "pixtral", "image_size": 560, "patch_size": 14},
        image_token_index=processor.image_token_id,
        tie_word_embeddings=family == "mistral3",
    )
