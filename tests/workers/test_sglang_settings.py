"""The checks that run before SGLang does, and so need none."""

import json
import shutil
import sys
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.loading.quantised import as_published
from tests.support.checkpoints import FAMILIES, edit_json
from tests.support.processes import run
from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_language_model, load_skeleton
from triptych.models.weights import memory
from triptych.settings import DecodeSettings
from triptych.workers.backends.sglang.arguments import parse_arguments
from triptych.workers.backends.sglang.patches import require, wrap
from triptych.workers.backends.sglang.patches.language_model import language_weights
from triptych.workers.backends.sglang.sizes import check_engine_fits, divide_share, pool_arguments
from triptych.workers.backends.sglang.support import check_runs_on_sglang
from triptych.workers.backends.sglang.weights import check_weights_are_whole
from triptych.workers.device import Device
from triptych.workers.gpu_share import GpuShare, MemoryClaim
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
        ("enable_custom_logit_processor=false", "needs"),
    ],
)
def test_bad_arguments(text, cause):
    with pytest.raises(StartupError, match=cause):
        parse_arguments([text])


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_given_all_of_the_language_model_and_none_of_the_tower(tiny, family):
    checkpoint = Checkpoint(tiny(family))
    given = sum(tensor.numel() for name, tensor in language_weights(checkpoint))
    model = load_language_model(checkpoint, torch.float32, torch.device("cpu"), "sdpa")
    drafts = family == "glm_ocr"
    assert drafts or given == sum(
        each.numel()
        for each in {each.data_ptr(): each for each in model.state_dict().values()}.values()
    )
    assert not any("vis" in name or "audio" in name for name, _ in language_weights(checkpoint))


def test_a_patch_whose_target_has_gone_fails_at_once():
    class Manager:
        def __init__(self):
            self.peers = {}

        def reload(self):
            return "reloaded"

    require(Manager, "peers", "reload")
    with pytest.raises(AttributeError, match="Manager has no agent"):
        require(Manager, "agent")
    with pytest.raises(AttributeError, match="redial"):
        wrap(Manager, "redial", print)
    wrap(Manager, "reload", lambda original, manager: original(manager).upper())
    assert Manager().reload() == "RELOADED"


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


def test_experts_reach_it_as_published_however_they_were_saved(tiny, tmp_path):
    saved, published = tiny("qwen3_vl_moe"), as_published(tiny("qwen3_vl_moe"), tmp_path / "model")
    torch.testing.assert_close(
        *(dict(language_weights(Checkpoint(each))) for each in (saved, published))
    )


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("qwen3_5", {}, "even intervals"),  # the tiny one attends in its third and fifth layers
        ("qwen3_vl_moe", {}, "three deepstack features"),  # the tiny one has two
        ("gemma4_moe", {}, "stop seeing each other"),
        ("llava_next", {}, "sliding window"),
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


def test_it_sizes_its_own_pools_only_on_a_gpu_that_it_has_to_itself(tiny, tmp_path):
    checkpoint, settings = Checkpoint(tiny("qwen3_vl")), DecodeSettings(device="cpu")
    device = Device(settings, 1024, [pb.STAGE_DECODE])
    device.share = GpuShare(tmp_path, MemoryClaim())
    assert pool_arguments(checkpoint, device, settings, {}) == {}
    sized = DecodeSettings(device="cpu", kv_memory_fraction=0.3)
    assert "max_total_tokens" in pool_arguments(checkpoint, device, sized, {})
    with closing(GpuShare(tmp_path, MemoryClaim())):
        assert "max_total_tokens" in pool_arguments(checkpoint, device, settings, {})
    device.share.close()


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
    flags = [
        "--backend=sglang",
        f"--sglang-python={sys.executable}",
        f"--model={tiny('llava_next')}",
    ]
    assert "Use --backend hf" in run("up", *flags).stderr
