"""The floors that `make bench-gpu` divides by, against torch's own count of the arithmetic."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

from benchmarks.gpu.floors import Floors, Hardware
from benchmarks.gpu.shapes import SHAPES

ONE_FLOP_A_SECOND = Hardware("", 2, bytes_per_second=math.inf, flops_per_second=1)


@pytest.fixture(scope="module")
def model(tiny):
    folder = tiny("qwen2_5_vl")
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


def flops(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return pytest.approx(counter.get_total_flops(), rel=0.002)  # rotary angles are left out


def test_a_prompt_and_the_token_after_it(model):
    floors, text = Floors(model.config, ONE_FLOP_A_SECOND), model.config.text_config
    prompts = torch.zeros(3, 50, dtype=torch.long)
    # Eager attention also multiplies the pairs that the causal mask then drops.
    masked = 3 * (50 * 49 / 2) * 4 * text.num_hidden_layers * text.hidden_size
    assert floors.prefill(50, prompts=3) + masked == flops(model, prompts, logits_to_keep=1)
    cache = model(prompts, use_cache=True).past_key_values
    assert floors.token(51, streams=3) == flops(model, prompts[:, :1], past_key_values=cache)


def test_the_tower(model):
    pixels, grid = torch.zeros(8 * 12, 3 * 2 * 14 * 14), torch.tensor([[1, 8, 12]])
    floor = Floors(model.config, ONE_FLOP_A_SECOND).tower(len(pixels))
    assert floor == flops(model.model.visual, pixels, grid)


def test_one_stream_of_the_7b_reads_its_weights_but_not_its_embedding_table():
    one_byte_a_second = Hardware("", 2, bytes_per_second=1, flops_per_second=math.inf)
    floors = Floors(SHAPES["Qwen2.5-VL-7B"](None)[1], one_byte_a_second)
    assert floors.token(context=0) == pytest.approx(14.14e9, rel=0.001)
    assert floors.token(context=1000) - floors.token(context=0) == 1000 * 56 * 1024


def test_one_stream_reads_only_its_own_experts():
    floors = Floors(SHAPES["Qwen3-VL-30B-A3B"](None)[1], ONE_FLOP_A_SECOND)
    assert floors.token_items(0, streams=1) == pytest.approx(3.04e9, rel=0.01)
    assert floors.token_items(0, streams=10_000) == pytest.approx(30.2e9, rel=0.01)


def test_a_tower_without_windows(tiny):
    folder = tiny("qwen3_vl")
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    pixels, grid = torch.zeros(8 * 12, 3 * 2 * 14 * 14), torch.tensor([[1, 8, 12]])
    floor = Floors(model.config, ONE_FLOP_A_SECOND).tower(len(pixels))
    assert floor == flops(model.model.visual, pixels, grid)
