"""Tiny LLaVA-1.5 and LLaVA-NeXT."""

import transformers as hf

from tests.support.builders.parts import TOWER, byte_tokenizer, chat_template, text_config

PINPOINTS = [[28, 56], [56, 28], [56, 56], [84, 28], [28, 84]]


def llava(family):
    tokenizer = byte_tokenizer([], adds_bos=True, image_token="<image>")
    sizes = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
    if family == "llava":
        prefix, tiling, text = "Llava", {}, text_config(tokenizer, model_type="llama")
        image_processor = hf.CLIPImageProcessor(**sizes)
    else:
        prefix, tiling = "LlavaNext", {"image_grid_pinpoints": PINPOINTS}
        text = text_config(tokenizer, model_type="mistral", sliding_window=48)
        image_processor = hf.LlavaNextImageProcessor(**sizes, **tiling)
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=image_processor,
        tokenizer=tokenizer,
        patch_size=7,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template=chat_template("<image>\n"),
    )
    return processor, getattr(hf, f"{prefix}Config")(
        text_config=text,
        vision_config=hf.CLIPVisionConfig(**TOWER, image_size=28, patch_size=7),
        image_token_index=tokenizer.image_token_id,
        **tiling,
    )
