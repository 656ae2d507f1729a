"""Tiny SmolVLM and Idefics3."""

import transformers as hf

from tests.support.builders.parts import TOWER, byte_tokenizer, chat_template, text_config


def smolvlm(family):
    prefix = {"smolvlm": "SmolVLM", "idefics3": "Idefics3"}[family]
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    frames = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>"]
    tokenizer = byte_tokenizer([*frames, *cells], image_token="<image>")
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    sampling = {"fps": 1, "max_frames": 6, "video_size": {"longest_edge": 32}}
    video = hf.SmolVLMVideoProcessor(**sizes, video_sampling=sampling)
    parts = {"video_processor": video} if family == "smolvlm" else {}
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=getattr(hf, f"{prefix}ImageProcessor")(**sizes),
        tokenizer=tokenizer,
        image_seq_len=4,
        chat_template="<s>" + chat_template("<image>"),
        **parts,
    )
    return processor, getattr(hf, f"{prefix}Config")(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
