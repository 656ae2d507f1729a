"""Builds a tiny random checkpoint of each family, offline."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.support.builders import gemma4, internvl, llava, mistral3, ocr, qwen, smolvlm, text

WITH_EXPERTS = ["qwen3_vl_moe", "qwen3_5_moe", "gemma4_moe", "deepseek_ocr2"]


def build(family, folder, seed=0):
    torch.manual_seed(seed)
    processor, config = (BUILDERS | VARIANTS | SHALLOW | TEXT_ONLY)[family](family)
    model = auto_class(config).from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("proj.bias"):
            weight.data.normal_(std=0.2)
        if name.endswith(("pos_embedding", "view_separator")):  # or they would be all zeros
            weight.data.normal_(std=0.2)
        if name.endswith("A_log"):  # as initialised, a recurrent state forgets within a few tokens
            weight.data.uniform_(-6, -1)
    tokenizer = getattr(processor, "tokenizer", processor)
    model.generation_config = hf.GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    if family == "qwen2_5_vl":  # as published
        model.generation_config.repetition_penalty = 1.05
        model.to(torch.bfloat16)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family in PUBLISHED_LAYOUTS:
        PUBLISHED_LAYOUTS[family](Path(folder))
    return str(folder)


def auto_class(config):
    is_text_only = config.model_type in TEXT_ONLY
    return hf.AutoModelForCausalLM if is_text_only else hf.AutoModelForImageTextToText


def case(family, *others):
    """The parameters of an engine's test, which CI runs only if the family is distinct."""
    return pytest.param(family, *others, marks=[] if family in DISTINCT else pytest.mark.exhaustive)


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


BUILDERS = {
    "smolvlm": smolvlm.smolvlm,
    "idefics3": smolvlm.smolvlm,
    "llava": llava.llava,
    "llava_next": llava.llava,
    "qwen2_5_vl": qwen.qwen,
    "qwen3_vl": qwen.qwen,
    "qwen3_vl_moe": qwen.qwen,
    "qwen3_5": qwen.qwen,
    "qwen3_5_moe": qwen.qwen,
    "gemma4": gemma4.gemma4,
    "gemma4_moe": gemma4.gemma4,
    "paddleocr_vl": ocr.paddleocr_vl,
    "glm_ocr": ocr.glm_ocr,
    "internvl": internvl.internvl,
    "mistral3": mistral3.mistral3,
    "lighton_ocr": ocr.lighton_ocr,
    "deepseek_ocr2": ocr.deepseek_ocr2,
    "gemma4_unified": gemma4.gemma4_unified,
}
FAMILIES = list(BUILDERS)
# One for each kind of cache, of positions and of mask. To the engine, the others are like these.
DISTINCT = ["smolvlm", "qwen3_vl", "qwen3_5", "gemma4", "gemma4_moe"]
# A family with another of its language models. Each gets one parity test, and not the whole suite.
VARIANTS = {
    "internvl_qwen2": internvl.internvl,
    "internvl_llama": internvl.internvl,
    "mistral3_mistral": mistral3.mistral3,
}
# For tests that dictate a long answer, and so have no use for the model's depth.
SHALLOW = {"qwen3_5_shallow": qwen.shallow_qwen3_5, "gemma4_shallow": gemma4.gemma4}
TEXT_ONLY = dict.fromkeys(text.OPTIONS, text.text_only)
# What turns the folder that transformers saves into the one that the makers publish.
PUBLISHED_LAYOUTS = {
    "paddleocr_vl": ocr.flatten_paddleocr_vl,
    "glm_ocr": ocr.add_glm_ocr_draft_layer,
}
