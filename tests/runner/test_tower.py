"""The vision tower's packed attention, against transformers' own."""

import pytest
import torch

from tests.support.pictures import photo
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_encoder
from triptych.runner.fast_paths import FastPaths
from triptych.runner.vision import packed_attention


@pytest.mark.parametrize(
    "family", ["qwen2_5_vl", "qwen3_vl", "paddleocr_vl", "glm_ocr", "mistral3"]
)
@pytest.mark.parametrize("sizes", [[(64, 64)], [(420, 310)], [(200, 90), (64, 150), (200, 90)]])
@torch.inference_mode()
def test_one_call_a_layer_gives_the_same_embeddings(tiny, monkeypatch, family, sizes):
    def attend(*arguments, original=packed_attention.scaled_dot_product_attention, **options):
        calls.append(None)
        return original(*arguments, **options)

    checkpoint, paths, calls = Checkpoint(tiny(family)), FastPaths(enabled=True), []
    model = load_encoder(checkpoint, torch.float32, torch.device("cpu"))
    inputs = checkpoint.family.images.preprocess(
        [photo(size=size) for size in sizes], low_detail=False
    )
    expected = checkpoint.family.images.embed(model, inputs)
    packed_attention.use_packed_attention(model, paths)
    monkeypatch.setattr(packed_attention, "scaled_dot_product_attention", attend)
    torch.testing.assert_close(
        checkpoint.family.images.embed(model, inputs), expected, atol=1e-4, rtol=0
    )
    passes = len(sizes) if family == "mistral3" else 1  # its images go through one by one
    assert len(calls) == passes * checkpoint.config.vision_config.num_hidden_layers


def test_a_large_image_is_not_padded_beside_small_ones():
    lengths = [600, 8, 8, 8]
    query, key, value = torch.randn(3, sum(lengths), 2, 8)
    boundaries = torch.tensor([0, *lengths]).cumsum(0)
    found = packed_attention.packed_attention(query, key, value, boundaries, 600, 0.3)
    torch.testing.assert_close(
        found, packed_attention._attend_padded(query, key, value, lengths, 0.3)
    )
