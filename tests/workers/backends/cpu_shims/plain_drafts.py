"""An SGLang plugin with what it needs to check a tree of drafts on a CPU, in plain torch.

Its drafting, its bookkeeping and its calls to our sampler stay its own.
"""

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    attention = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
    HookRegistry.register(f"{attention}.forward_extend", _attend_in_trees, HookType.AROUND)
    pool = "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool"
    HookRegistry.register(f"{pool}.move_kv_cache", _move, HookType.REPLACE)
    HookRegistry.register(f"{pool}._init_kv_copy_and_warmup", lambda pool: None, HookType.REPLACE)


def _move(pool, targets, sources):
    for cache in (*pool.k_buffer, *pool.v_buffer):
        cache[targets] = cache[sources]


def _attend_in_trees(extend, backend, q, k, v, layer, batch, *arguments, **options):
    if not batch.forward_mode.is_target_verify():
        return extend(backend, q, k, v, layer, batch, *arguments, **options)
    stored = backend.kv_layers.read(layer.layer_id)
    keys, values, size = stored.key(), stored.value(), batch.spec_info.draft_token_num
    for cache, new in ((keys, k), (values, v)):
        cache[batch.out_cache_loc] = new.reshape(-1, *cache.shape[1:])
    queries = q.reshape(-1, size, layer.tp_q_head_num, layer.qk_head_dim)
    trees, outputs = batch.spec_info.custom_mask.view(-1, size, size), []
    for query, tree, row, length in zip(
        queries, trees, batch.req_pool_indices, batch.seq_lens.tolist(), strict=False
    ):
        slots = backend.req_to_token_pool.req_to_token[row, : length + size]
        by_head = (each.transpose(0, 1) for each in (query, keys[slots], values[slots]))
        mask = torch.cat((tree.new_ones(size, length), tree), dim=1)
        attended = torch.nn.functional.scaled_dot_product_attention(
            *by_head, mask, scale=layer.scaling, enable_gqa=True
        )
        outputs.append(attended.transpose(0, 1).flatten(1))
    return torch.cat(outputs)
