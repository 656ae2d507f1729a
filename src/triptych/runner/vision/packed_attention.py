"""Attention for a tower whose images and windows lie end to end, in one call a layer.

transformers would otherwise make a call for each window: thousands, for a phone's photograph.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from triptych.runner.fast_paths import FastPaths, check_close

# Only with "flash" in this name does transformers hand over the whole batch, with its boundaries.
ATTENTION = "triptych_flash_packed"
SHORT_SEGMENT = 256  # padding to this length costs little, however much of it there is
# Windows, and then whole images: past 128 tokens, an H100 runs another kernel.
CHECKED_LENGTHS = ([64, 16, 64, 4, 36], [600, 520, 260])


def use_packed_attention(model: Any, paths: FastPaths) -> None:
    def check_and_switch() -> None:
        config = model.config.vision_config
        heads = config.num_attention_heads
        for lengths in CHECKED_LENGTHS:
            _check(next(model.parameters()), heads, config.hidden_size // heads, lengths)
        config._attn_implementation = ATTENTION

    paths.attempt("packed vision attention", check_and_switch)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, scale: float
) -> Tensor:
    """Let each token see its own segment. Tensors are `[tokens, heads, head size]`."""
    if query.is_cuda and query.dtype != torch.float32:  # FlashAttention takes only 16 bits
        starts = boundaries.to(query.device, torch.int32)
        output: Any = varlen_attn(query, key, value, starts, starts, longest, longest, scale=scale)
        return output  # type: ignore[no-any-return]
    lengths = boundaries.diff().tolist()
    padded_work = len(lengths) * longest**2
    is_uneven = longest > SHORT_SEGMENT and padded_work > 2 * sum(each**2 for each in lengths)
    if is_uneven:  # whole images of very different sizes, which are few
        return _attend_apart(query, key, value, lengths, scale)
    return _attend_padded(query, key, value, lengths, scale)


def _attend_padded(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float
) -> Tensor:
    if min(lengths) == max(lengths):
        segments = (each.unflatten(0, (len(lengths), -1)) for each in (query, key, value))
        return _attend(*segments, mask=None, scale=scale).flatten(0, 1)
    sizes = torch.tensor(lengths, device=query.device)[:, None]
    offsets = torch.arange(max(lengths), device=query.device)
    is_real = offsets < sizes
    # Padding repeats a segment's own last token.
    indices = sizes.cumsum(0) - sizes + offsets.minimum(sizes - 1)
    padded = (each[indices] for each in (query, key, value))
    return _attend(*padded, mask=is_real[:, None, None], scale=scale)[is_real]


def _attend_apart(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float
) -> Tensor:
    segments = zip(*(each[None].split(lengths, dim=1) for each in (query, key, value)), strict=True)
    return torch.cat([_attend(*each, mask=None, scale=scale)[0] for each in segments])


def _attend(*query_key_value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Tensors are `[segments, tokens, heads, head size]`."""
    query, key, value = (each.transpose(1, 2) for each in query_key_value)
    return scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(1, 2)


def _check(like: Tensor, heads: int, head_size: int, lengths: list[int]) -> None:
    shape = 3, sum(lengths), heads, head_size
    query, key, value = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like)
    boundaries = torch.tensor([0, *accumulate(lengths)], device=like.device)
    scale = head_size**-0.5
    found = packed_attention(query, key, value, boundaries, max(lengths), scale)
    check_close("outputs", found, _attend_apart(query, key, value, lengths, scale))


@torch.library.custom_op("triptych::packed_attention", mutates_args=())
def _operator(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, scale: float
) -> Tensor:
    """The compiler does not look inside, so its code suits any segments."""
    return packed_attention(query, key, value, boundaries, longest, scale).contiguous()


_operator.register_fake(lambda query, *others: query.new_empty(query.shape))


def _for_transformers(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    **unused: Any,
) -> tuple[Tensor, None]:
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return _operator(query, key, value, cu_seq_lens_q, max_length_q, scaling)[None], None


AttentionInterface.register(ATTENTION, _for_transformers)
