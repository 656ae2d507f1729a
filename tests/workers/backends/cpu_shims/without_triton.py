"""An SGLang plugin that uses plain torch where a CPU would be given a Triton kernel."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    for target, replacement in {
        "kernels.ops.attention.fla.layernorm_gated.RMSNorm.forward": _gated_norm,
        "kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add": _add_shared_expert,
        "srt.layers.moe.topk.fused_topk": _top_experts,
    }.items():
        HookRegistry.register(f"sglang.{target}", replacement, HookType.REPLACE)


def _add_shared_expert(hidden, gate_weight, shared_output, output):
    output += (hidden @ gate_weight).sigmoid()[:, None] * shared_output


def _gated_norm(norm, x, z):
    from sglang.kernels.ops.attention.fla.layernorm_gated import rms_norm_ref

    return rms_norm_ref(x, norm.weight, norm.bias, z, norm.eps)


def _top_experts(hidden_states, gating_output, topk, renormalize, **unused):
    from sglang.srt.layers.moe.topk import fused_topk_torch_native

    return fused_topk_torch_native(hidden_states, gating_output, topk, renormalize)
