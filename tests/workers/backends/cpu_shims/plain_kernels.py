"""The kernels that SGLang's recurrent models, Gemma and drafts call on a CPU, in plain torch.

Its own are in a package that needs AMX. These keep their signatures, and update states in place.
"""

from itertools import pairwise

import torch
from torch.nn import functional as F

KERNELS = {}


def kernel(function):
    KERNELS[function.__name__] = function
    return function


@kernel
def fused_sigmoid_mul_cpu(x, gate):
    x.mul_(gate.sigmoid().view_as(x))


@kernel
def fused_qk_gemma_rmsnorm_cpu(q, k, q_weight, k_weight, epsilon, head_size):
    return [
        F.rms_norm(each.reshape(-1, head_size), [head_size], 1 + weight, epsilon)
        for each, weight in [(q, q_weight), (k, k_weight)]
    ]


@kernel
def fused_qk_gemma_rmsnorm_with_gate_cpu(q_gate, k, q_weight, k_weight, epsilon, head_size, heads):
    q, gate = q_gate.unflatten(1, (heads, 2, head_size)).unbind(2)
    q, k = fused_qk_gemma_rmsnorm_cpu(q, k, q_weight, k_weight, epsilon, head_size)
    return q, k, gate.contiguous()


@kernel
def fused_input_proj_cpu(hidden, qkvz_weight, ba_weight, is_packed):
    return F.linear(hidden, qkvz_weight), F.linear(hidden, ba_weight)


@kernel
def fused_qkvzba_split_reshape_cat_contiguous_cpu(qkvz, ba, key_heads, heads, key_size, size):
    qkv, z = qkvz.split([2 * key_heads * key_size + heads * size, heads * size], dim=1)
    return qkv, z.unflatten(1, (heads, size)), *ba.chunk(2, dim=1)


def convolve(x, state, weight, bias):
    """`x` and `state` are [channels, tokens]."""
    tokens = torch.cat([state, x], dim=1)
    state.copy_(tokens[:, -state.shape[1] :])
    return F.silu(F.conv1d(tokens, weight[:, None], bias, groups=len(weight)))


@kernel
def causal_conv1d_fn_cpu(
    x, weight, bias, conv_states, has_initial_state, cache_indices, query_start_loc, **unused
):
    conv_states[cache_indices[~has_initial_state]] = 0
    spans = zip(cache_indices, pairwise(query_start_loc), strict=True)
    pieces = [convolve(x[:, a:b], conv_states[slot], weight, bias) for slot, (a, b) in spans]
    return torch.cat(pieces, dim=1)


@kernel
def causal_conv1d_update_cpu(x, conv_states, weight, bias, activation, conv_state_indices):
    tokens = zip(x, conv_state_indices, strict=True)
    pieces = [convolve(each[:, None], conv_states[slot], weight, bias) for each, slot in tokens]
    return torch.cat(pieces, dim=1).T.contiguous()


@kernel
def fused_gdn_gating_cpu(A_log, a, b, dt_bias):
    return (-A_log.exp() * F.softplus(a + dt_bias))[None], b.sigmoid()[None]


@kernel
def chunk_gated_delta_rule_cpu(
    q, k, v, g, beta, initial_state, cu_seqlens, initial_state_indices, **unused
):
    q, k = (each[0] * (each[0].square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(v.shape[2] // each.shape[1], dim=1) for each in (q, k))
    output = torch.empty_like(v)
    for slot, span in zip(initial_state_indices, pairwise(cu_seqlens), strict=True):
        state = initial_state[slot]  # [heads, value size, key size]
        for at in range(*span):
            state.mul_(g[0, at].exp()[:, None, None])
            error = v[0, at] - torch.einsum("hvk,hk->hv", state, k[at])
            state.add_(torch.einsum("h,hv,hk->hvk", beta[0, at], error, k[at]))
            output[0, at] = torch.einsum("hvk,hk->hv", state, q[at]) / q.shape[-1] ** 0.5
    return output, None, None


@kernel
def fused_sigmoid_gating_delta_rule_update_cpu(
    A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **unused
):
    g, beta = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    states = initial_state_source, cu_seqlens, initial_state_indices
    return chunk_gated_delta_rule_cpu(q, k, v, g, beta, *states)[0]


@kernel
def assign_extend_cache_locs_cpu(rows, table, starts, ends, output, width):
    slots = torch.cat([table[row, a:b] for row, a, b in zip(rows, starts, ends, strict=True)])
    output[: len(slots)] = slots


@kernel
def fill_accept_out_cache_loc_cpu(accepted, slots, output):
    kept = slots[accepted[accepted >= 0].long()]
    output[: len(kept)] = kept


@kernel
def reconstruct_indices_from_tree_mask(mask, lengths, positions, indices, *links_and_sizes):
    from sglang.srt.speculative.ngram_worker import _derive_tree_links

    first_child, next_sibling, count, size = links_and_sizes
    positions.copy_((lengths[:, None] + mask.view(count, size, size).sum(2) - 1).flatten())
    indices.copy_(torch.arange(count * size).view(count, size))
    first_child[:], next_sibling[:] = _derive_tree_links(mask.numpy(), count, size)


@kernel
def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, **tree):
    """Follows each tree from its root, for as long as a child is the model's own token."""
    for row, indices in enumerate(tree["retrive_index"]):
        node, depth = 0, 0
        while True:
            accept_index[row, depth] = indices[node]
            predicts[indices[node]] = token = tree["target_predict"][row, node]
            node = tree["retrive_next_token"][row, node]
            while node != -1 and candidates[row, node] != token:
                node = tree["retrive_next_sibling"][row, node]
            if node == -1 or depth + 1 == accept_index.shape[1]:
                break
            depth += 1
        accept_token_num[row] = depth


@kernel
def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, width):
    pieces = slots[: (ends - starts).sum()].split((ends - starts).tolist())
    for row, start, piece in zip(rows, starts, pieces, strict=True):
        table[row, start : start + len(piece)] = piece


@kernel
def gemma_qkv_rmsnorm_cpu(q, k, v, q_weight, k_weight, head_dim, eps, **unused):
    for values, weight in ((q, q_weight), (k, k_weight), (v, None)):
        if values is not None:
            heads = values.unflatten(1, (-1, head_dim))
            heads.copy_(F.rms_norm(heads, [head_dim], weight, eps))


@kernel
def gemma_rmsnorm_residual_scalar_cpu(hidden, weight, residual, scalar, epsilon):
    return (F.rms_norm(hidden, weight.shape, weight, epsilon) + residual) * scalar


# Gemma's module looks these up as it is imported, though only experts call them.
for name in (
    "gemma_dual_rmsnorm_residual_scalar",
    "gemma4_fused_routing",
    "gemma_routing_post_topk",
):
    KERNELS[f"{name}_cpu"] = None
