"""A checkpoint with Qwen2.5-VL-7B's shapes and random weights, which needs no download.

Its answers are nonsense, but each costs as much as one of the published model's.
"""

from pathlib import Path
from typing import Any

import torch
import transformers as hf

from tests.support.builders.parts import byte_tokenizer, chat_template

VISION_START, VISION_END, IMAGE = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"
VOCABULARY_SIZE = 152_064
REPETITION_PENALTY = 1.05
PIXEL_RANGE = {"min_pixels": 4 * 28 * 28, "max_pixels": 16_384 * 28 * 28}
LANGUAGE_MODEL = {
    "vocab_size": VOCABULARY_SIZE,
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128_000,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
TOWER = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "out_hidden_size": 3584,
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}


def write_checkpoint(folder: Path, device: str, layers: int | None) -> None:
    """`layers` cuts the language model and the tower down to that many each."""
    processor = _processor()
    torch.manual_seed(0)
    with torch.device(device):  # a CPU takes minutes to draw eight billion numbers
        config = config_for(processor.tokenizer, layers)
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config = hf.GenerationConfig(
        eos_token_id=processor.tokenizer.eos_token_id, repetition_penalty=REPETITION_PENALTY
    )
    unfinished = folder.with_name(f"{folder.name}.unfinished")
    model.save_pretrained(unfinished)
    processor.save_pretrained(unfinished)
    unfinished.rename(folder)


def config_for(tokenizer: Any, layers: int | None) -> Any:
    language_model = LANGUAGE_MODEL | {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    tower = dict(TOWER)
    if layers:
        language_model["num_hidden_layers"] = layers
        tower |= {"depth": layers, "fullatt_block_indexes": list(range(7, layers, 8))}
    return hf.Qwen2_5_VLConfig(
        text_config=language_model,
        vision_config=tower,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        vision_start_token_id=tokenizer.convert_tokens_to_ids(VISION_START),
        vision_end_token_id=tokenizer.convert_tokens_to_ids(VISION_END),
        tie_word_embeddings=False,
    )


def make_tokenizer(words: int = 0) -> Any:
    return byte_tokenizer(
        [VISION_START, VISION_END], words=words, image_token=IMAGE, video_token="<|video_pad|>"
    )


def _processor() -> Any:
    # Filled up with words, so that whatever token the model draws makes text, as a real one does.
    tokenizer = make_tokenizer(words=VOCABULARY_SIZE - len(make_tokenizer()))
    return hf.Qwen2_5_VLProcessor(
        image_processor=hf.Qwen2VLImageProcessor(**PIXEL_RANGE),
        video_processor=hf.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=chat_template(VISION_START + IMAGE + VISION_END),
    )
