"""Quantised checkpoints: each half is loaded rightly or refused, and never read as plain."""

import re
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.loading.quantised import (
    BLOCK,
    EVERY_LAYER,
    FORMATS,
    as_published,
    block_fp8,
    quantise,
)
from tests.models.loading.test_adapters import save_adapter
from tests.support.checkpoints import FAMILIES, edit_json
from tests.support.pictures import photo
from tests.support.reference import Reference
from tests.support.stack import running_stack
from triptych import message
from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_encoder, load_language_model, load_skeleton
from triptych.models.weights import quantisation
from triptych.runner.cpu.decoder_weights import DecoderWeights
from triptych.workers.backends.sglang.weights import check_weights_are_whole

CAT = [message("user", "What is this?", [photo("chelsea", (200, 90))])]
GREEDY = {"temperature": 0, "max_tokens": 12}
CPU = torch.device("cpu")
WITH_STACKED_EXPERTS = ("qwen3_vl_moe", "gemma4_moe")


def tower_of(folder):
    return load_encoder(Checkpoint(str(folder)), torch.float32, CPU).state_dict()


def language_model_of(folder):
    return load_language_model(Checkpoint(str(folder)), torch.float32, CPU, "sdpa").state_dict()


def edit_weights(folder, change):
    file = folder / "model.safetensors"
    weights = load_file(file)
    save_file({change(key): weights[key] for key in weights if change(key)}, file)


async def test_fp8_is_served_as_transformers_generates(tiny, tmp_path):
    folder = str(quantise(tiny("qwen3_vl"), tmp_path, "fp8").folder)
    async with running_stack(folder) as stack:
        answer = await stack.client.generate(CAT, logprobs=2, **GREEDY)
    reference = Reference(folder)
    reference.assert_parity(answer, CAT, 12)
    reference.assert_logprobs(answer, CAT, 2)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *((family, "fp8") for family in FAMILIES if family not in WITH_STACKED_EXPERTS),
        *(
            (family, name)
            for family in ("qwen2_5_vl", "llava")
            for name in ("fp8-dynamic", "w4a16")
        ),
    ],
)
def test_both_halves_hold_the_values_that_were_stored(tiny, tmp_path, family, name):
    copies = quantise(tiny(family), tmp_path, name, EVERY_LAYER)
    for half in (tower_of, language_model_of):
        torch.testing.assert_close(half(copies.folder), half(copies.plain), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_a_plain_tower_needs_no_quantisation_package(tiny, tmp_path, monkeypatch, name):
    folder = quantise(tiny("qwen2_5_vl"), tmp_path, name).folder
    for module in [each for each in sys.modules if each.startswith("compressed_tensors")]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    torch.testing.assert_close(tower_of(folder), tower_of(tiny("qwen2_5_vl")), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["awq", "gptq", "nvfp4"])
def test_what_transformers_cannot_load_here_is_refused(tiny, tmp_path, name):
    folder = quantise(tiny("qwen3_vl"), tmp_path, name, EVERY_LAYER).folder
    with pytest.raises(StartupError, match=r"(?s)language model .* is quantised.*--backend sglang"):
        language_model_of(folder)
    with pytest.raises(StartupError, match=r"(?s)vision tower .* is quantised.*left unquantised"):
        tower_of(folder)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_quantised_tensors_without_a_config_are_refused(tiny, tmp_path, name):
    folder = quantise(tiny("qwen3_vl"), tmp_path, name).folder
    edit_json(folder / "config.json", without=["quantization_config"])
    with pytest.raises(StartupError, match="no quantization_config"):
        language_model_of(folder)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("fp8", lambda key: "" if "1.mlp.up_proj.weight_scale" in key else key, "has no scale"),
        ("w4a16", lambda key: "" if "1.mlp.up_proj.weight_scale" in key else key, "has no scale"),
        ("fp8", lambda key: key.removesuffix("_inv"), "finds a scale only under"),
    ],
)
def test_a_scale_that_transformers_would_miss_is_refused(tiny, tmp_path, name, change, cause):
    folder = quantise(tiny("qwen3_vl"), tmp_path, name).folder
    edit_weights(folder, change)
    with pytest.raises(StartupError, match=cause):
        language_model_of(folder)


@pytest.mark.parametrize("name", ["fp8", "w4a16"])
def test_a_tensor_that_transformers_would_not_apply_is_refused(tiny, tmp_path, name):
    def with_reordered_inputs(weight):
        tensors, rounded = FORMATS[name][0](weight)
        groups = torch.arange(weight.shape[1], dtype=torch.int32).flip(0) // BLOCK
        return tensors | {"weight_g_idx": groups}, rounded

    folder = quantise(tiny("qwen3_vl"), tmp_path, name, quantiser=with_reordered_inputs).folder
    with pytest.raises(StartupError, match=r"leave out .*weight_g_idx"):
        language_model_of(folder)


@pytest.mark.parametrize("family", WITH_STACKED_EXPERTS)
def test_stacked_experts_whose_scales_transformers_drops_are_refused(tiny, tmp_path, family):
    copies = quantise(tiny(family), tmp_path, "fp8")
    with pytest.raises(StartupError, match=r"leave out .*experts\.down_proj_scale_inv.*sglang"):
        language_model_of(copies.folder)
    torch.testing.assert_close(tower_of(copies.folder), tower_of(copies.plain), rtol=0, atol=0)


def test_blocks_that_transformers_would_misplace_are_refused(tiny, tmp_path):
    """A side of 96 has blocks of 64 and 32, which it would take for two of 48."""
    folder = quantise(tiny("qwen3_vl"), tmp_path, "fp8", quantiser=partial(block_fp8, block=64))
    config = FORMATS["fp8"][1] | {"weight_block_size": [64, 64]}
    edit_json(folder.folder / "config.json", quantization_config=config)
    with pytest.raises(StartupError, match="not a whole number of"):
        language_model_of(folder.folder)


def test_layers_that_stay_quantised_are_never_read_raw(tiny, tmp_path, monkeypatch):
    """As with bitsandbytes or AWQ, whose packages the tests do not install."""
    monkeypatch.setattr(quantisation, "DEQUANTISED_METHODS", ())
    copies = quantise(tiny("qwen3_vl"), tmp_path, "fp8-dynamic")
    model = load_language_model(Checkpoint(str(copies.folder)), torch.float32, CPU, "sdpa")
    with pytest.raises(NotImplementedError, match="layers are quantised"):
        DecoderWeights(model)
    adapter = save_adapter(str(copies.plain), tmp_path / "adapter").folder
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(copies.folder))
    with pytest.raises(StartupError, match="into quantised layers"):
        language_model_of(adapter)


async def test_an_adapter_is_merged_into_a_dequantised_base(tiny, tmp_path):
    copies = quantise(tiny("qwen3_vl"), tmp_path, "fp8")
    saved = save_adapter(str(copies.plain), tmp_path / "adapter")
    edit_json(saved.folder / "adapter_config.json", base_model_name_or_path=str(copies.folder))
    async with running_stack(str(saved.folder), topology="epd") as stack:
        saved.reference.assert_parity(await stack.client.generate(CAT, **GREEDY), CAT, 12)


@pytest.mark.parametrize(("family", "name"), [("qwen3_vl_moe", "fp8"), ("qwen3_5_moe", "awq")])
def test_sglang_is_given_quantised_experts(tiny, tmp_path, family, name):
    folder = quantise(as_published(tiny(family), tmp_path / "model"), tmp_path, name).folder
    checkpoint = Checkpoint(str(folder))
    skeleton = load_skeleton(checkpoint)
    check_weights_are_whole(checkpoint, skeleton)
    edit_json(folder / "config.json", without=["quantization_config"])
    with pytest.raises(StartupError, match="no quantization_config"):
        check_weights_are_whole(Checkpoint(str(folder)), skeleton)
    edit_weights(folder, lambda key: "" if re.search(r"0\.mlp\.experts\.(7|down)", key) else key)
    with pytest.raises(StartupError, match=r"lacks .*layers\.0\.mlp\.experts"):
        check_weights_are_whole(checkpoint, skeleton)


@pytest.mark.parametrize("name", FORMATS)
def test_sglang_is_given_only_a_whole_checkpoint(tiny, tmp_path, name):
    folder = quantise(tiny("qwen2_5_vl"), tmp_path, name).folder
    checkpoint = Checkpoint(str(folder))
    skeleton = load_skeleton(checkpoint)
    check_weights_are_whole(checkpoint, skeleton)
    edit_weights(folder, lambda key: "" if "1.mlp.up_proj" in key and "scale" in key else key)
    with pytest.raises(StartupError, match=r"1\.mlp\.up_proj\.\w+ has no scale"):
        check_weights_are_whole(checkpoint, skeleton)
    edit_weights(folder, lambda key: "" if "layers.1.mlp.up_proj" in key else key)
    with pytest.raises(StartupError, match=r"lacks .*layers\.1\.mlp\.up_proj"):
        check_weights_are_whole(checkpoint, skeleton)
