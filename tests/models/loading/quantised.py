"""Copies of a tiny checkpoint, laid out as the published quantised ones are."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json

BLOCK = 16  # the published ones have 128, which is wider than these models
FP8 = torch.float8_e4m3fn
LANGUAGE_LAYERS = r"(?!.*vis(ual|ion)).*layers\.\d+\..*_proj(_qkv|_z)?\.weight"
EVERY_LAYER = r".*(_proj|attn\.qkv|attn\.proj)\.weight"
STACKED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


def block_fp8(weight, block=BLOCK):
    """As Qwen's own FP8 releases: a scale for each square block."""
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % block, 0, -rows % block))
    blocks = padded.unflatten(0, (-1, block)).unflatten(2, (-1, block))
    scales = blocks.abs().amax(dim=(1, 3)) / torch.finfo(FP8).max
    spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
    values = (weight / spread).to(FP8)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * spread


def channel_fp8(weight):
    """As llm-compressor's FP8-dynamic: a scale for each output."""
    scales = weight.abs().amax(dim=1, keepdim=True) / torch.finfo(FP8).max
    values = (weight / scales).to(FP8)
    return {"weight": values, "weight_scale": scales}, values.float() * scales


def four_bits(weight):
    """Each weight as a step from -7 to 7, with a scale for each group of inputs."""
    groups = weight.unflatten(1, (-1, BLOCK))
    scales = groups.abs().amax(dim=2, keepdim=True) / 7
    steps = (groups / scales).round()
    return steps.flatten(1).int(), scales[..., 0], (steps * scales).flatten(1)


def pack(steps, dtype=torch.int32):
    """Side by side along each row, with the first in the lowest bits."""
    count = 2 * dtype.itemsize
    nibbles = (steps + 8).long().unflatten(1, (-1, count))
    return (nibbles << 4 * torch.arange(count)).sum(dim=2).to(dtype)


def packed_int4(weight):
    steps, scales, rounded = four_bits(weight)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": pack(steps), "weight_scale": scales, "weight_shape": shape}, rounded


# The three below have the published names, types and shapes. No test decodes their values.


def awq(weight):
    steps, scales, rounded = four_bits(weight)
    zeros = pack(torch.zeros_like(scales.T, dtype=torch.int32))
    return {"qweight": pack(steps.T), "qzeros": zeros, "scales": scales.T.half()}, rounded


def gptq(weight):
    tensors, rounded = awq(weight)
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // BLOCK
    return tensors | {"qweight": pack(four_bits(weight)[0]).T, "g_idx": groups}, rounded


def nvfp4(weight):
    steps, scales, rounded = four_bits(weight)
    tensors = {"weight": pack(steps, torch.uint8), "weight_scale": scales.to(FP8)}
    return tensors | {"weight_scale_2": torch.ones(()), "input_scale": torch.ones(())}, rounded


def compressed_tensors(layout, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*visual.*"],
    }


EIGHT_BITS = {"num_bits": 8, "type": "float", "symmetric": True}
FORMATS = {
    "fp8": (
        block_fp8,
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "ignored_layers": ["lm_head", "model.visual"],
        },
    ),
    "fp8-dynamic": (
        channel_fp8,
        compressed_tensors(
            "float-quantized",
            EIGHT_BITS | {"strategy": "channel"},
            EIGHT_BITS | {"strategy": "token", "dynamic": True},
        ),
    ),
    "w4a16": (
        packed_int4,
        compressed_tensors(
            "pack-quantized",
            {"num_bits": 4, "type": "int", "strategy": "group", "group_size": BLOCK},
        ),
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": BLOCK, "version": "gemm"}),
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": BLOCK}),
    "nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}),
}


def quantise(model, folder, name, layers=LANGUAGE_LAYERS, quantiser=None):
    """Also gives `plain`, a checkpoint with the values that the quantised weights stand for."""
    default_quantiser, config = FORMATS[name]
    stored, rounded = {}, {}
    for key, weight in load_file(Path(model, "model.safetensors")).items():
        if re.fullmatch(layers, key):
            tensors, rounded[key] = (quantiser or default_quantiser)(weight.float())
            stored |= {key.removesuffix("weight") + last: each for last, each in tensors.items()}
        elif name == "fp8" and key.endswith(STACKED_EXPERTS):
            experts, values = zip(*map(block_fp8, weight.float()), strict=True)
            rounded[key] = torch.stack(values)
            for last in experts[0]:
                stacked = torch.stack([expert[last] for expert in experts])
                stored[key + last.removeprefix("weight")] = stacked
        else:
            stored[key] = rounded[key] = weight
    copies = SimpleNamespace(folder=folder / name, plain=folder / "plain")
    for copy, weights in [(copies.folder, stored), (copies.plain, rounded)]:
        shutil.copytree(model, copy)
        save_file({key: weights[key].contiguous() for key in weights}, copy / "model.safetensors")
    edit_json(copies.folder / "config.json", quantization_config=config)
    return copies


def as_published(model, folder):
    """A copy with stacked experts as Qwen3-VL's makers store them. transformers saves otherwise."""
    file = shutil.copytree(model, folder) / "model.safetensors"
    weights = load_file(file)
    for name in weights:
        if name.endswith(STACKED_EXPERTS):
            weights[name] = weights[name].mT.contiguous()
    save_file(weights, file)
    return str(folder)
