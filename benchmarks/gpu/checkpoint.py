"""A checkpoint with a published model's shapes and random weights, which needs no download.

Its answers are nonsense, but each costs as much as one of the published model's.
"""

from pathlib import Path

import torch
import transformers as hf

from benchmarks.gpu.shapes import SHAPES

REPETITION_PENALTY = 1.05  # as Qwen2.5-VL has


def write_checkpoint(folder: Path, shapes: str, device: str, layers: int | None) -> None:
    """`layers` cuts the language model and the tower down to that many each."""
    processor, config = SHAPES[shapes](layers)
    torch.manual_seed(0)
    with torch.device(device):  # a CPU takes minutes to draw eight billion numbers
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config = hf.GenerationConfig(eos_token_id=processor.tokenizer.eos_token_id)
    if config.model_type == "qwen2_5_vl":
        model.generation_config.repetition_penalty = REPETITION_PENALTY
    unfinished = folder.with_name(f"{folder.name}.unfinished")
    model.save_pretrained(unfinished)
    processor.save_pretrained(unfinished)
    unfinished.rename(folder)
