"""An SGLang plugin that multiplies by block FP8 weights in float32. SGLang itself loads them."""

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

FP8 = "sglang.srt.layers.quantization.fp8"


def register():
    for target, replacement in {
        "Fp8Config.get_supported_act_dtypes": lambda *config: [torch.float32],
        "Fp8LinearMethod.process_weights_after_loading": lambda method, layer: None,
        "Fp8LinearMethod.apply": _multiply,
    }.items():
        HookRegistry.register(f"{FP8}.{target}", replacement, HookType.REPLACE)


def _multiply(method, layer, x, bias=None):
    rows, columns = method.weight_block_size
    scales = layer.weight_scale_inv.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return torch.nn.functional.linear(x, layer.weight.float() * scales, bias)
