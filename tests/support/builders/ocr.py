"""The processors and configs of tiny checkpoints of the OCR families."""

import json

import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.builders.parts import TOWER, byte_tokenizer, chat_template, text_config

MIN_PIXELS, MAX_PIXELS = 56 * 56, 28 * 28 * 400
# As published, the heads together are wider than the hidden state.
HEADS = {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]},
}


def paddleocr_vl(family):
    start, image, end = "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"
    tokenizer = byte_tokenizer([start, end], image_token=image)
    processor = hf.PaddleOCRVLProcessor(
        image_processor=hf.PaddleOCRVLImageProcessor(min_pixels=MIN_PIXELS, max_pixels=MAX_PIXELS),
        tokenizer=tokenizer,
        chat_template=chat_template(start + image + end),
    )
    return processor, hf.PaddleOCRVLConfig(
        text_config=text_config(tokenizer, tie_word_embeddings=False, **HEADS),
        vision_config=TOWER | {"image_size": 84, "patch_size": 14},
        image_token_id=tokenizer.image_token_id,
        vision_start_token_id=tokenizer.convert_tokens_to_ids(start),
        vision_end_token_id=tokenizer.convert_tokens_to_ids(end),
        tie_word_embeddings=False,
    )


def flatten_paddleocr_vl(folder):
    """As published, each config is flat, and names code of the makers' own that we never run."""
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    config = text | config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    config["vision_config"]["model_type"] = "paddleocr_vl"
    config["sliding_window"] = None
    config["auto_map"] = {"AutoConfig": "configuration_paddleocr_vl.PaddleOCRVLConfig"}
    (folder / "config.json").write_text(json.dumps(config))

    processor = json.loads((folder / "processor_config.json").read_text())
    processor["auto_map"] = {
        "AutoImageProcessor": "image_processing_paddleocr_vl.PaddleOCRVLImageProcessor",
        "AutoProcessor": "processing_paddleocr_vl.PaddleOCRVLProcessor",
    }
    images = processor.pop("image_processor") | {"min_pixels": MIN_PIXELS, "max_pixels": MAX_PIXELS}
    del images["size"]
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "preprocessor_config.json").write_text(json.dumps(images | processor))


def glm_ocr(family):
    start, image, end = "<|begin_of_image|>", "<|image|>", "<|end_of_image|>"
    video = ["<|begin_of_video|>", "<|video|>", "<|end_of_video|>"]
    tokenizer = byte_tokenizer([start, image, end, *video])
    # The bounds count the pixels of two frames.
    size = {"shortest_edge": 2 * MIN_PIXELS, "longest_edge": 2 * MAX_PIXELS}
    processor = hf.Glm46VProcessor(
        image_processor=hf.Glm46VImageProcessor(size=size),
        tokenizer=tokenizer,
        video_processor=hf.Glm46VVideoProcessor(),
        chat_template=chat_template(start + image + end),
    )
    names = ["image_start", "image", "image_end", "video_start", "video", "video_end"]
    token_ids = tokenizer.convert_tokens_to_ids([start, image, end, *video])
    return processor, hf.GlmOcrConfig(
        text_config=text_config(tokenizer, num_nextn_predict_layers=1, **HEADS),
        vision_config=TOWER | {"out_hidden_size": 64},
        **{f"{name}_token_id": each for name, each in zip(names, token_ids, strict=True)},
    )


def add_glm_ocr_draft_layer(folder):
    """As published, the weights end with a layer for multi-token prediction, which goes unused."""
    file = folder / "model.safetensors"
    weights = load_file(file)
    last = {name: each for name, each in weights.items() if "language_model.layers.2." in name}
    weights |= {name.replace(".2.", ".3."): -each for name, each in last.items()}
    save_file(weights, file, {"format": "pt"})


def lighton_ocr(family):
    names = {"image_token": "<|image_pad|>", "image_break_token": "<|vision_pad|>"}
    tokenizer = byte_tokenizer([], image_end_token="<|vision_end|>", **names)
    processor = hf.LightOnOcrProcessor(
        image_processor=hf.PixtralImageProcessor(size={"longest_edge": 560}, patch_size=14),
        tokenizer=tokenizer,
        chat_template=chat_template(tokenizer.image_token),
    )
    return processor, hf.LightOnOcrConfig(
        text_config=text_config(tokenizer, model_type="qwen3", head_dim=32),
        vision_config=TOWER | {"model_type": "pixtral", "image_size": 560, "patch_size": 14},
        image_token_id=tokenizer.image_token_id,
    )


def deepseek_ocr2(family):
    """The tower's queries fix the sizes at 16 x 16 and 12 x 12 tokens, so its patches are tiny."""
    tokenizer = byte_tokenizer(["<image>"], adds_bos=True)
    images = hf.DeepseekOcr2ImageProcessor(size={"height": 64, "width": 64}, tile_size=48)
    images.image_mean = [0.4, 0.5, 0.6]
    processor = hf.DeepseekOcr2Processor(images, tokenizer, chat_template("<image>"), patch_size=1)
    sam = TOWER | {"image_size": 64, "patch_size": 1, "window_size": 8, "global_attn_indexes": []}
    sam |= {"num_hidden_layers": 1, "output_channels": 8, "downsample_channels": [16, 32]}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    layers = {"mlp_layer_types": ["dense", "sparse", "sparse"], "max_position_embeddings": 4096}
    encoder = TOWER | {"num_key_value_heads": 2, "vocab_size": 8}
    return processor, hf.DeepseekOcr2Config(
        text_config=text_config(tokenizer, **experts, **layers),
        vision_config={"sam_config": sam, "encoder_config": encoder},
        image_token_id=processor.image_token_id,
    )
