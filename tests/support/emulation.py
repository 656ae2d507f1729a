"""Lets a CPU run the code that a GPU would be given. Only the kernels at the bottom stand in."""

from functools import partial
from types import SimpleNamespace

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    torch_chunk_gated_delta_rule,
    torch_recurrent_gated_delta_rule,
)

from triptych.runner.attention import flash, triton_kernel
from triptych.runner.executor import DeviceExecutor
from triptych.runner.gpu import delta_net, layers, selection
from triptych.runner.sampling import filters
from triptych.runner.vision import compiled
from triptych.runner.vision.packed_attention import use_packed_attention
from triptych.workers import device
from triptych.workers.backends import draft_costs, kv_pool

H100 = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)
COMPILED = [layers.compiled_layer, compiled._call_layer, filters._cut, filters._cut_among]


def emulate_gpu(monkeypatch, with_inductor=False):
    """Without Inductor, which is slow on a CPU, the traced graphs run as they are."""
    monkeypatch.setattr(triton_kernel, "paged_attention", rounding_kernel)
    monkeypatch.setattr(flash, "varlen_attn", flash_attention)
    monkeypatch.setattr(delta_net, "chunk_gated_delta_rule", chunk_rule)
    monkeypatch.setattr(delta_net, "fused_recurrent_kda_fwd", recurrent_rule)
    monkeypatch.setattr(selection, "GraphRecorder", lambda: lambda work: work)
    monkeypatch.setattr(filters, "SORTING_DEVICES", ())
    if not with_inductor:
        monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph)
    torch.compiler.reset()
    for each in COMPILED:  # so that later tests find them plain again
        monkeypatch.setattr(each, "_function", each.plain)


def emulate_gpu_workers(monkeypatch, free_bytes=2**26):
    """Workers then start as on a GPU, with its defaults, and their pools size themselves."""

    def speed_up_tower(tower, encoder, paths):
        if encoder.packs_images:
            use_packed_attention(tower.model, paths)
        paths.attempt("compiled vision layers", lambda: compiled.compile_tower(tower, encoder))

    emulate_gpu(monkeypatch)
    # The trial of a step's memory gives its sequences the same states, and drops its results.
    monkeypatch.setattr(
        delta_net, "fused_recurrent_kda_fwd", partial(recurrent_rule, may_share=True)
    )
    always = property(lambda self: True, lambda self, value: None)
    monkeypatch.setattr(device.Device, "is_gpu", always, raising=False)
    monkeypatch.setattr(DeviceExecutor, "reads_late", always, raising=False)
    monkeypatch.setenv("UCX_CUDA_IPC_CACHE", "n")  # as the worker would, but not for good
    monkeypatch.setattr(device, "TOWER_BYTES", free_bytes // 8)
    gpu = SimpleNamespace(uuid="emulated", total_memory=free_bytes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, free_bytes))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(kv_pool, "choose_runner", torch.inference_mode()(selection.gpu_runner))
    monkeypatch.setattr(draft_costs, "TORCH_ON_CPU", draft_costs.GPU)
    monkeypatch.setattr("triptych_encoder.service.speed_up_tower", speed_up_tower)


def forbid_plain_fallback(monkeypatch):
    """From here on, a call that fits no compiled variant raises."""
    set_stance = torch.compiler.set_stance
    monkeypatch.setattr(torch.compiler, "set_stance", lambda _: set_stance("fail_on_recompile"))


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


def flash_attention(query, key, value, starts, key_starts, longest, most_keys, **options):
    """`varlen_attn` as its documentation has it."""
    assert (starts.dtype, options["window_size"][1]) == (torch.int32, 0)
    stored, lengths = torch.stack((key, value), -3), options.get("seqused_k")
    if (tables := options.get("block_table")) is None:  # each token is then a block
        stored, lengths = stored[:, None], key_starts.diff()
        tables = key_starts[:-1, None] + torch.arange(most_keys)
    assert starts.diff().max() <= longest
    assert lengths.max() <= most_keys
    batch = SimpleNamespace(
        query_lengths=starts.diff().tolist(),
        query_starts=starts,
        context_ends=lengths,
        block_tables=tables,
        horizons=None,
    )
    return rounding_kernel(query, stored, batch, options["scale"], options["window_size"][0] + 1)


def chunk_rule(*tensors, initial_state, cu_seqlens, **unused):
    prompts = zip(*(each.split(cu_seqlens.diff().tolist(), 1) for each in tensors), strict=True)
    results = [
        torch_chunk_gated_delta_rule(*own, initial_state=state[None], output_final_state=True)
        for own, state in zip(prompts, initial_state, strict=True)
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, dim=1), torch.cat(states)


def recurrent_rule(
    *tensors, initial_state, cu_seqlens, ssm_state_indices, out, may_share=False, **unused
):
    has_token = cu_seqlens.diff().bool()
    query, key, value, decay, beta = (each[0, has_token, None] for each in tensors)
    indices = ssm_state_indices[has_token]
    is_shared = len(indices.unique()) < len(indices)
    assert may_share or not is_shared, "two programs would race for one state"
    outputs, initial_state[indices] = torch_recurrent_gated_delta_rule(
        query, key, value, decay[..., 0], beta, initial_state[indices], output_final_state=True
    )
    out.fill_(torch.nan)[0, has_token] = outputs[:, 0]
