"""A tower's attention in tower.c, as transformers calls it."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from triptych.runner.cpu.structures import AttentionStruct
from triptych.runner.cpu.weights import PanelFormat
from triptych.runner.fast_paths import check_close


@dataclass(frozen=True)
class NativeAttention:
    """Lets each token see its own segment, which is an image or a window of one."""

    library: ctypes.CDLL
    dtype: torch.dtype  # of what its two products multiply: float32 or bfloat16

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, scale: float
    ) -> Tensor:
        """Tensors are `[tokens, heads, head size]`."""
        if not query.shape == key.shape == value.shape or boundaries[-1] != len(query):
            raise RuntimeError(f"segments of {boundaries[-1]} tokens got keys of {key.shape}")
        output = torch.empty(query.shape)
        attention = AttentionStruct(
            query=query.float(),
            key=key.float(),
            value=value.float(),
            output=output,
            scratch=torch.empty(2, *query.shape),
            boundaries=boundaries.long(),
            segments=len(boundaries) - 1,
            heads=query.shape[1],
            size=query.shape[2],
            format=PanelFormat.of(self.dtype),
            scale=scale,
        )
        self.library.apply_attention(ctypes.byref(attention), torch.get_num_threads())
        return output

    def check(self) -> None:
        inputs = 3 * torch.randn(3, 2, 151, 3, 24, generator=torch.Generator().manual_seed(0))
        query, key, value = inputs.transpose(2, 3)
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=0.05)
        found, _ = self._for_batch(None, query, key, value, None, is_causal=False, scaling=0.05)
        check_close(
            "outputs", found.flatten(0, 1), expected.transpose(1, 2).flatten(0, 1), self.dtype
        )

    def use_in(self, config: Any, packs_images: bool) -> None:
        if not packs_images and config._attn_implementation != "sdpa":
            return  # its attention may be of another kind
        # Only with "flash" in this name does transformers hand over the segments' boundaries.
        name = f"triptych_{'flash' if packs_images else 'batch'}_{PanelFormat.of(self.dtype).name}"
        AttentionInterface.register(name, self._for_packed if packs_images else self._for_batch)
        if not packs_images:
            AttentionMaskInterface.register(name, sdpa_mask)
        config._attn_implementation = name

    def _for_packed(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        return self(query, key, value, options["cu_seq_lens_q"], options["scaling"])[None], None

    def _for_batch(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> Any:
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        is_alike = query.shape == key.shape == value.shape
        has_bias = attention_mask is not None or options.get("position_bias") is not None
        if has_bias or is_causal or not is_alike:
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        images, _, tokens, size = query.shape
        query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
        boundaries, scale = tokens * torch.arange(images + 1), options.get("scaling") or size**-0.5
        return self(query, key, value, boundaries, scale).unflatten(0, (images, tokens)), None
