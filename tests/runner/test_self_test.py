"""In 16 bits, the check at start passes a right kernel and catches a wrong one."""

from functools import partial

import pytest
import torch

from tests.support.checkpoints import FAMILIES, WITH_EXPERTS, case
from tests.support.emulation import (
    emulate_gpu,
    forbid_plain_fallback,
    recurrent_rule,
    rounding_kernel,
)
from tests.support.runners import assert_matches_stock, runner_inputs
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_encoder
from triptych.runner import projections
from triptych.runner.attention import triton_kernel
from triptych.runner.fast_paths import FastPaths
from triptych.runner.gpu import selection
from triptych.runner.gpu.graphs import GraphRunner
from triptych.runner.hf import HfRunner
from triptych.runner.vision import packed_attention

EVERY_PATH = {"attention kernel", "FlashAttention", "compiled layers", "CUDA graphs"}


@pytest.fixture(autouse=True)
def emulated_gpu(monkeypatch):
    emulate_gpu(monkeypatch)
    forbid_plain_fallback(monkeypatch)
    monkeypatch.setattr(selection, "compile_top_p", lambda *arguments: None)  # tested by itself


@torch.inference_mode()
def on_gpu(tiny_folder, block_size=16):
    """The runner, its inputs, and the problem of each path that it lacks."""
    inputs = runner_inputs(tiny_folder, block_size, torch.bfloat16)
    images, paths = inputs.embeddings.clone(), FastPaths(enabled=True)
    runner = selection.gpu_runner(inputs, paths, 8, 512)
    inputs.embeddings.copy_(images)
    lost = {name: problem for name, problem in paths.problems.items() if problem}
    assert lost or paths.problems.keys() >= EVERY_PATH
    return runner, inputs, lost


@pytest.mark.parametrize(
    ("family", "block_size"), [*(case(each, 16) for each in FAMILIES), ("qwen3_vl_moe", 256)]
)
def test_right_kernels_pass_and_then_match_with_no_more_compiling(tiny, family, block_size):
    runner, inputs, lost = on_gpu(tiny(family), block_size)
    assert not lost
    assert_matches_stock(lambda inputs: runner, inputs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("family", ["gemma4", *WITH_EXPERTS])
def test_a_model_that_magnifies_rounding_fails_no_right_kernel(tiny, family, seed):
    assert not on_gpu(tiny(family, seed))[2]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma4_moe"])
def test_a_mask_that_is_off_by_one_is_caught(tiny, family, monkeypatch):
    monkeypatch.setattr(triton_kernel, "paged_attention", partial(rounding_kernel, blind_to=1))
    runner, inputs, lost = on_gpu(tiny(family))
    assert "differ from the plain path's" in lost["attention kernel"]
    assert runner.attention is HfRunner(inputs).attention


def test_a_kernel_that_is_wrong_only_for_long_contexts_is_caught(tiny, monkeypatch):
    def kernel(query, cache, batch, scale, window):
        return rounding_kernel(query, cache, batch, scale, window or 512)

    monkeypatch.setattr(triton_kernel, "paged_attention", kernel)
    assert "differ from the plain path's" in on_gpu(tiny("llava"))[2]["attention kernel"]


def test_a_recurrent_kernel_that_stores_no_state_is_caught(tiny, monkeypatch):
    def forgetful(*tensors, initial_state, **options):
        recurrent_rule(*tensors, initial_state=initial_state.clone(), **options)

    monkeypatch.setattr("triptych.runner.gpu.delta_net.fused_recurrent_kda_fwd", forgetful)
    runner, inputs, lost = on_gpu(tiny("qwen3_5_shallow"))
    assert "its states differ" in lost["recurrent kernels"]
    assert isinstance(runner, GraphRunner)
    assert_matches_stock(lambda inputs: runner, inputs)


@pytest.mark.parametrize("family", ["llava", "gemma4_moe"])
@pytest.mark.parametrize("names", [("q_proj", "k_proj"), ("gate_proj", "up_proj")], ids=str)
def test_a_layer_that_is_compiled_wrongly_is_caught(tiny, family, names, monkeypatch):
    def stack_with_a_shift(model):
        projections.stack_projections(model)
        for name, module in model.named_modules():
            if name.endswith(names[1]):
                module._start -= 1

    monkeypatch.setattr(selection, "stack_projections", stack_with_a_shift)
    runner, inputs, lost = on_gpu(tiny(family))
    assert list(lost) == ["compiled layers"]
    assert "differ from the plain path's" in lost["compiled layers"]
    assert_matches_stock(lambda inputs: runner, inputs)


def test_a_graph_that_does_nothing_is_caught(tiny, monkeypatch):
    monkeypatch.setattr(selection, "GraphRecorder", lambda: lambda work: lambda: None)
    runner, _, lost = on_gpu(tiny("qwen3_vl_moe"))
    assert isinstance(runner, HfRunner)
    assert "differ from the plain path's" in lost["CUDA graphs"]


def test_a_towers_kernel_that_is_wrong_only_for_whole_images_is_caught(tiny, monkeypatch):
    def kernel(
        query, key, value, boundaries, longest, scale, right=packed_attention.packed_attention
    ):
        return right(query, key, value, boundaries, longest, scale * (2 if longest > 128 else 1))

    monkeypatch.setattr(packed_attention, "packed_attention", kernel)
    model = load_encoder(Checkpoint(tiny("qwen2_5_vl")), torch.bfloat16, torch.device("cpu"))
    packed_attention.use_packed_attention(model, paths := FastPaths(enabled=True))
    assert "differ from the plain path's" in paths.problems["packed vision attention"]
