"""Builds a tiny random checkpoint of each family, offline."""

import json
import shutil
from pathlib import Path

import torch
import transformers as hf

from tests.support.builders import internvl, mistral3, ocr
from tests.support.builders.parts import TOWER, byte_tokenizer
from tests.support.builders.parts import chat_template as _template
from tests.support.builders.parts import text_config as _text

PINPOINTS = [[28, 56], [56, 28], [56, 56], [84, 28], [28, 84]]


def build(family, folder, seed=0):
    torch.manual_seed(seed)
    processor, config = (BUILDERS | VARIANTS)[family](family)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("proj.bias"):
            weight.data.normal_(std=0.2)
    model.generation_config = hf.GenerationConfig(eos_token_id=processor.tokenizer.eos_token_id)
    if family == "qwen2_5_vl":  # as published
        model.generation_config.repetition_penalty = 1.05
        model.to(torch.bfloat16)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family in PUBLISHED_LAYOUTS:
        PUBLISHED_LAYOUTS[family](Path(folder))
    return str(folder)


def twin_of(model, folder):
    """A copy whose every tensor is the same for its first 4 KiB, and has other signs after that."""
    file = shutil.copytree(model, folder) / "model.safetensors"
    content = bytearray(file.read_bytes())
    data_start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:data_start])
    header.pop("__metadata__")
    for tensor in header.values():
        start, end = (data_start + offset for offset in tensor["data_offsets"])
        for sign_byte in range(start + 4096 + 3, end, 4):
            content[sign_byte] ^= 0x80
    file.write_bytes(content)
    return str(folder)


def edit_json(path, without=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in without}))


def _smolvlm(family):
    prefix = {"smolvlm": "SmolVLM", "idefics3": "Idefics3"}[family]
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    frames = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>"]
    tokenizer = byte_tokenizer([*frames, *cells], image_token="<image>")
    parts = {"video_processor": hf.SmolVLMVideoProcessor()} if family == "smolvlm" else {}
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=getattr(hf, f"{prefix}ImageProcessor")(
            size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
        ),
        tokenizer=tokenizer,
        image_seq_len=4,
        chat_template="<s>" + _template("<image>"),
        **parts,
    )
    return processor, getattr(hf, f"{prefix}Config")(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


def _llava(family):
    tokenizer = byte_tokenizer([], adds_bos=True, image_token="<image>")
    sizes = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
    if family == "llava":
        prefix, tiling, text = "Llava", {}, _text(tokenizer, model_type="llama")
        image_processor = hf.CLIPImageProcessor(**sizes)
    else:
        prefix, tiling = "LlavaNext", {"image_grid_pinpoints": PINPOINTS}
        text = _text(tokenizer, model_type="mistral", sliding_window=48)
        image_processor = hf.LlavaNextImageProcessor(**sizes, **tiling)
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=image_processor,
        tokenizer=tokenizer,
        patch_size=7,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template=_template("<image>\n"),
    )
    return processor, getattr(hf, f"{prefix}Config")(
        text_config=text,
        vision_config=hf.CLIPVisionConfig(**TOWER, image_size=28, patch_size=7),
        image_token_index=tokenizer.image_token_id,
        **tiling,
    )


def _qwen(family):
    start, end = "<|vision_start|>", "<|vision_end|>"
    tokenizer = byte_tokenizer(
        [start, end], image_token="<|image_pad|>", video_token="<|video_pad|>"
    )
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 14, "initializer_range": 0.2}
    if family == "qwen2_5_vl":
        prefix, video = "Qwen2_5_VL", hf.Qwen2VLVideoProcessor()
        text = _text(tokenizer, rope_parameters=rope)
        vision |= {"window_size": 56, "fullatt_block_indexes": [1]}
    else:
        prefix, video = "Qwen3VL", hf.Qwen3VLVideoProcessor()
        text = _text(tokenizer, rope_parameters=rope | {"mrope_interleaved": True}, head_dim=16)
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=hf.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=28 * 28 * 400),
        tokenizer=tokenizer,
        video_processor=video,
        chat_template=_template(f"{start}<|image_pad|>{end}"),
    )
    return processor, getattr(hf, f"{prefix}Config")(
        text_config=text,
        vision_config=vision,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        vision_start_token_id=tokenizer.convert_tokens_to_ids(start),
        vision_end_token_id=tokenizer.convert_tokens_to_ids(end),
        tie_word_embeddings=family == "qwen3_vl",
    )


BUILDERS = {
    "smolvlm": _smolvlm,
    "idefics3": _smolvlm,
    "llava": _llava,
    "llava_next": _llava,
    "qwen2_5_vl": _qwen,
    "qwen3_vl": _qwen,
    "paddleocr_vl": ocr.paddleocr_vl,
    "glm_ocr": ocr.glm_ocr,
    "internvl": internvl.internvl,
    "mistral3": mistral3.mistral3,
}
FAMILIES = list(BUILDERS)
# A family with another of its language models. Each gets one parity test, and not the whole suite.
VARIANTS = {
    "internvl_qwen2": internvl.internvl,
    "internvl_llama": internvl.internvl,
    "mistral3_mistral": mistral3.mistral3,
}
# What turns the folder that transformers saves into the one that the makers publish.
PUBLISHED_LAYOUTS = {
    "paddleocr_vl": ocr.flatten_paddleocr_vl,
    "glm_ocr": ocr.add_glm_ocr_draft_layer,
}
