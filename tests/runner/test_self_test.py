"""In 16 bits, the check at start passes a right kernel and catches a wrong one."""

from functools import partial

import pytest
import torch

from tests.support.checkpoints import FAMILIES, WITH_EXPERTS, case
from tests.support.runners import assert_matches_stock, runner_inputs
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_encoder
from triptych.runner import selection
from triptych.runner.attention import triton_kernel
from triptych.runner.fast_paths import FastPaths
from triptych.runner.hf import HfRunner
from triptych.runner.self_test import SelfTest
from triptych.runner.vision import packed_attention


def rounding_kernel(query, cache, batch, scale, window, blind_to=0):
    """It rounds where the GPU's does, which Triton's interpreter cannot in bfloat16."""
    outputs, block_size = [], cache.shape[1]
    for index, own in enumerate(query.split(batch.query_lengths)):
        end, start = int(batch.context_ends[index]), int(batch.query_starts[index])
        positions = torch.arange(end - len(own), end)[:, None]
        at = torch.arange(max(0, end - len(own) - window + 1) if window else 0, end)
        stored = cache[batch.block_tables[index, at // block_size], at % block_size].float()
        keys, values = stored.repeat_interleave(own.shape[1] // stored.shape[2], 2).unbind(1)
        last = positions if batch.horizons is None else batch.horizons[start:][: len(own), None]
        is_seen = (at <= (last - blind_to).clamp(min=0)) & (positions - at < (window or end))
        scores = torch.einsum("qhd,khd->hqk", own.float(), keys) * scale
        weights = scores.masked_fill(~is_seen, -torch.inf).softmax(2).to(query.dtype).float()
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return torch.cat(outputs).to(query.dtype)


@pytest.fixture(autouse=True)
def emulated_gpu(monkeypatch):
    monkeypatch.setattr(triton_kernel, "paged_attention", rounding_kernel)
    monkeypatch.setattr(selection, "GraphRecorder", lambda: lambda work: work)


@torch.inference_mode()
def on_gpu(inputs):
    inputs.family.prepare_decoder(inputs.model.get_decoder())
    images, paths = inputs.embeddings.clone(), FastPaths(enabled=True)
    runner = selection._on_gpu(inputs, SelfTest(inputs), paths, 8)
    inputs.embeddings.copy_(images)
    return runner, paths.problems


@pytest.mark.parametrize("family", [*map(case, dict.fromkeys([*FAMILIES, *WITH_EXPERTS]))])
def test_a_right_kernel_passes_and_then_matches_on_mixed_steps(tiny, family):
    inputs = runner_inputs(tiny(family), dtype=torch.bfloat16)
    runner, problems = on_gpu(inputs)
    assert list(problems.values()) == ["", ""]
    assert_matches_stock(lambda inputs: runner, inputs)


@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("family", ["gemma4", *WITH_EXPERTS])
def test_a_model_that_magnifies_rounding_fails_no_right_kernel(tiny, family, seed):
    _, problems = on_gpu(runner_inputs(tiny(family, seed), dtype=torch.bfloat16))
    assert list(problems.values()) == ["", ""]


@pytest.mark.parametrize("family", ["qwen2_5_vl", *WITH_EXPERTS])
def test_a_mask_that_is_off_by_one_is_caught(tiny, family, monkeypatch):
    monkeypatch.setattr(triton_kernel, "paged_attention", partial(rounding_kernel, blind_to=1))
    runner, problems = on_gpu(runner_inputs(tiny(family), dtype=torch.bfloat16))
    assert runner is None
    assert "differ from the plain path's" in problems["attention kernel"]


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_a_graph_that_does_nothing_is_caught(tiny, family, monkeypatch):
    monkeypatch.setattr(selection, "GraphRecorder", lambda: lambda work: lambda: None)
    runner, problems = on_gpu(runner_inputs(tiny(family), dtype=torch.bfloat16))
    assert isinstance(runner, HfRunner)
    assert "differ from the plain path's" in problems["CUDA graphs"]


def test_a_towers_kernel_that_is_wrong_only_for_whole_images_is_caught(tiny, monkeypatch):
    def kernel(
        query, key, value, boundaries, longest, scale, right=packed_attention.packed_attention
    ):
        return right(query, key, value, boundaries, longest, scale * (2 if longest > 128 else 1))

    monkeypatch.setattr(packed_attention, "packed_attention", kernel)
    model = load_encoder(Checkpoint(tiny("qwen2_5_vl")), torch.bfloat16, torch.device("cpu"))
    packed_attention.use_packed_attention(model, paths := FastPaths(enabled=True))
    assert "differ from the plain path's" in paths.problems["packed vision attention"]
