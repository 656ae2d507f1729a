"""The checks that run before SGLang does, and so need none."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.loading.quantised import as_published
from tests.support.checkpoints import edit_json
from tests.support.processes import run
from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_skeleton
from triptych.models.weights import memory
from triptych.settings import DecodeSettings
from triptych.workers.backends.sglang.arguments import parse_arguments
from triptych.workers.backends.sglang.sizes import check_engine_fits, divide_share, pool_arguments
from triptych.workers.backends.sglang.support import check_runs_on_sglang
from triptych.workers.backends.sglang.weights import check_weights_are_whole
from triptych.workers.device import Device
from triptych_cli.flags import as_text


def test_arguments_survive_their_variable(monkeypatch):
    texts = ("tp-size=2", "--quantization=fp8", "cuda_graph_bs=[1, 2]", "disable_cuda_graph=True")
    monkeypatch.setenv("TRIPTYCH_SGLANG_ARG", as_text(texts))
    assert parse_arguments(DecodeSettings().sglang_arg) == {
        "tp_size": 2,
        "quantization": "fp8",
        "cuda_graph_bs": [1, 2],
        "disable_cuda_graph": True,
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tp_size", "name=value"),
        ("dtype=half", "--dtype"),
        ("speculative_algorithm=EAGLE", "needs"),
    ],
)
def test_bad_arguments(text, cause):
    with pytest.raises(StartupError, match=cause):
        parse_arguments([text])


def test_the_native_sampler_allows_speculation():
    assert parse_arguments(["speculative_algorithm=EAGLE"], "native")


@pytest.mark.parametrize("family", ["smolvlm", "llava", "llava_next", "gemma4"])
def test_other_families_are_refused(tiny, family):
    with pytest.raises(StartupError, match="Use --backend hf"):
        check_runs_on_sglang(Checkpoint(tiny(family)))


@pytest.mark.parametrize(
    ("family", "lost", "cause"),
    [
        ("qwen2_5_vl", "layers.1.input_", "lacks 64 of the 64 values"),
        ("qwen3_vl", "layers.1.input_", "lacks 64 of the 64 values"),
        ("qwen3_vl_moe", "layers.1.mlp.experts.down", "values of .*1.mlp.experts.down_proj"),
        ("qwen3_5", "layers.1.linear_attn.A_log", "values of .*A_log"),
        ("qwen3_5_moe", "layers.1.mlp.experts.7.up", "lacks 3072 of .*experts.gate_up_proj"),
    ],
)
def test_a_missing_weight_is_found(tiny, tmp_path, family, lost, cause):
    whole = Checkpoint(as_published(tiny(family), tmp_path / "model"))
    check_weights_are_whole(whole, load_skeleton(whole))
    [file] = whole.weight_files
    weights = load_file(file) | {"mtp.fc.weight": torch.zeros(999, 99)}  # for drafts, and no help
    save_file({key: weights[key] for key in weights if lost not in key}, file)
    with pytest.raises(StartupError, match=cause):
        check_weights_are_whole(whole, load_skeleton(whole))


def test_experts_that_sglang_would_transpose_wrongly_are_refused(tiny):
    checkpoint = Checkpoint(tiny("qwen3_vl_moe"))
    with pytest.raises(StartupError, match="it would transpose"):
        check_weights_are_whole(checkpoint, load_skeleton(checkpoint))


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("qwen3_5", {}, "even intervals"),  # the tiny one attends in its third and fifth layers
        ("qwen3_vl_moe", {}, "three deepstack features"),  # the tiny one has two
        ("qwen3_vl_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_a_config_that_sglang_reads_otherwise_is_refused(tiny, tmp_path, family, change, cause):
    config = shutil.copytree(tiny(family), tmp_path / "model") / "config.json"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | change)
    with pytest.raises(StartupError, match=cause):
        check_runs_on_sglang(Checkpoint(str(config.parent)))


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("qwen3_vl", {}, (100, 0)),
        ("qwen3_vl", {"tp_size": 2}, (200, 0)),
        ("qwen3_vl", {"tp_size": 4}, (200, 0)),  # it has only two KV heads
        ("qwen3_vl", {"tp_size": 2, "enable_dp_attention": True}, (100, 0)),
        ("qwen3_5", {}, (50, 50)),
        ("qwen3_5", {"tp_size": 4}, (100, 200)),
    ],
)
def test_each_gpu_gives_its_share_to_the_kv_and_the_states(tiny, family, options, expected):
    layout = Checkpoint(tiny(family)).family.cache_layout(16, 2)
    assert divide_share(100, layout, options) == expected


@pytest.mark.parametrize(("tokens", "states"), [(16, 5), (1024, 15), (10**6, 40)])
def test_the_states_take_what_the_kv_does_within_the_batchs_needs(tiny, tokens, states):
    """A state of the tiny model takes 4 blocks, and a request takes 5 states."""
    checkpoint = Checkpoint(tiny("qwen3_5"))
    settings = DecodeSettings(
        device="cpu", dtype="float16", kv_pool_tokens=tokens, max_batch_size=8
    )
    arguments = pool_arguments(checkpoint, Device(settings, 1024, [pb.STAGE_DECODE]), settings, {})
    assert (arguments["max_total_tokens"], arguments["max_mamba_cache_size"]) == (tokens, states)


def test_weights_that_are_too_large_fit_when_they_are_spread(tiny, tmp_path, monkeypatch):
    checkpoint = Checkpoint(tiny("qwen3_vl"))
    skeleton = load_skeleton(checkpoint)
    device = Device(DecodeSettings(device="cpu"), 1024, [pb.STAGE_DECODE])
    monkeypatch.setattr(memory, "CGROUP_LIMIT", tmp_path / "memory.max")
    memory.CGROUP_LIMIT.write_text(str(3 * skeleton.num_parameters()))
    check_engine_fits(checkpoint, skeleton, device, {"tp_size": 2})
    with pytest.raises(StartupError, match="GiB free"):
        check_engine_fits(checkpoint, skeleton, device, {})
    with pytest.raises(StartupError, match="tp_size must be a number"):
        check_engine_fits(checkpoint, skeleton, device, {"tp_size": "two"})


def test_the_commands_say_what_is_missing(tiny):
    assert 'pip install ".[sglang]"' in run("decode", "--backend=sglang").stderr
    assert "--sglang-python" in run("up", "--backend=sglang").stderr
    assert "e+pd" in run("up", "--backend=sglang", "--topology=epd").stderr
    flags = ["--backend=sglang", f"--sglang-python={sys.executable}", f"--model={tiny('llava')}"]
    assert "Use --backend hf" in run("up", *flags).stderr
