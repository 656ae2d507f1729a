"""The vision tower's fast paths, against transformers' own."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from benchmarks.counts.fake_gpu import fake_gpu, move_weights
from tests.support.checkpoints import FAMILIES, case
from tests.support.emulation import emulate_gpu, forbid_plain_fallback
from tests.support.pictures import photo
from tests.support.processes import ROOT
from tests.support.runners import DEVICE, IS_EMULATED
from triptych.models.checkpoint import Checkpoint
from triptych.models.encoders import pixels
from triptych.models.loading import load_encoder
from triptych.multimodal.item import Pixels
from triptych.runner.fast_paths import FastPaths, check_close
from triptych.runner.vision import packed_attention
from triptych.runner.vision.compiled import compile_tower
from triptych.runner.vision.tower import VisionTower

WAITING = "mistral3", "lighton_ocr", "deepseek_ocr2"  # towers that make the host wait


def tower_of(model):
    weight = next(model.parameters())
    return VisionTower(model, SimpleNamespace(rows=weight.new_empty(1, 1)), save=None)


def pixels_of(images, size):
    tiles = images.split_into_tiles(photo(size=size), low_detail=False)
    return Pixels(images, tiles, images.normalisation, None, size)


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
    tower, inputs = tower_of(model), [pixels_of(checkpoint.family.images, size) for size in sizes]
    expected = tower.run_tiles(inputs)
    packed_attention.use_packed_attention(model, paths)
    monkeypatch.setattr(packed_attention, "scaled_dot_product_attention", attend)
    torch.testing.assert_close(tower.run_tiles(inputs), expected, atol=1e-4, rtol=0)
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


@pytest.mark.parametrize("family", FAMILIES)
def test_bytes_become_the_very_floats_that_the_processor_makes(tiny, family):
    images = Checkpoint(tiny(family)).family.images
    tiles = pixels_of(images, (150, 90)).tiles
    with patch.dict(pixels.AS_BYTES, clear=True), patch("torch.Tensor.byte", torch.Tensor.float):
        expected = pixels_of(images, (150, 90)).tiles
    for tile, floats in zip(tiles, expected, strict=True):
        assert tile[pixels.PIXELS].dtype == torch.uint8
        found = images.normalised(tile[pixels.PIXELS], images.normalisation)
        assert torch.equal(found, floats[pixels.PIXELS])


@pytest.mark.parametrize(
    "family", FAMILIES if IS_EMULATED or DEVICE.type == "cuda" else [*map(case, FAMILIES)]
)
@torch.inference_mode()
def test_a_compiled_tower_takes_any_images_with_no_more_compiling(tiny, family, monkeypatch):
    if DEVICE.type == "cpu":
        emulate_gpu(monkeypatch, with_inductor=IS_EMULATED)
    forbid_plain_fallback(monkeypatch)
    checkpoint = Checkpoint(tiny(family))
    images, tower = (
        checkpoint.family.images,
        tower_of(load_encoder(checkpoint, torch.bfloat16, DEVICE)),
    )
    if images.packs_images:
        packed_attention.use_packed_attention(tower.model, FastPaths(enabled=True))
    sizes = [[(64, 64)], [(900, 40)], [(200, 90), (64, 150), (64, 150)], [(120, 120)] * 5]
    batches = [[pixels_of(images, size) for size in batch] for batch in sizes]
    expected = [torch.cat([*tower.run_tiles(batch)]) for batch in batches]
    compile_tower(tower, images)
    for batch, embeddings in zip(batches, expected, strict=True):
        check_close("embeddings", torch.cat([*tower.run_tiles(batch)]), embeddings)


def test_a_tower_that_is_compiled_wrongly_stays_plain(tiny, monkeypatch):
    def wrong(graph, *arguments, **options):
        return lambda *inputs: [1.5 * each for each in graph(*inputs)]

    emulate_gpu(monkeypatch)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", wrong)
    checkpoint = Checkpoint(tiny("llava"))
    images, tower = (
        checkpoint.family.images,
        tower_of(load_encoder(checkpoint, torch.bfloat16, torch.device("cpu"))),
    )
    expected = tower.run_tiles(batch := [pixels_of(images, (64, 64))])
    with pytest.raises(ArithmeticError, match="differ from the plain path's"):
        compile_tower(tower, images)
    assert torch.equal(tower.run_tiles(batch)[0], expected[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in WAITING])
def test_a_tower_never_makes_the_host_wait(tiny, family):
    """In a process of its own, which the fake GPU needs. Pixtral's own code waits."""
    code = f"from tests.runner.test_tower import count_waits; count_waits({tiny(family)!r})"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    assert int(output) == 0


def count_waits(folder):
    checkpoint = Checkpoint(folder)
    images = checkpoint.family.images
    model = load_encoder(checkpoint, torch.bfloat16, torch.device("cpu"))
    inputs = [pixels_of(images, size) for size in ((200, 90), (64, 150))]
    with fake_gpu() as gpu:
        move_weights(model, torch.bfloat16)
        with torch.inference_mode():
            if images.packs_images:
                packed_attention.use_packed_attention(model, FastPaths(enabled=True))
            before = gpu.tally.waits
            tower_of(model).run_tiles(inputs)
    print(gpu.tally.waits - before)
