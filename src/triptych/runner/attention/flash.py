"""torch's own FlashAttention, for the steps and layers that it can take."""

from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from triptych.runner.attention.triton_kernel import TritonAttention

PAGE_TOKENS = 256  # it reads blocks only if their size is a multiple of this
LARGEST_HEAD = 256


class FlashAttention(TritonAttention):
    """For 16 bits. Prompts that begin in this step need no blocks, so any block size will do."""

    def _attend(
        self, query: Tensor, entries: Tensor | None, cache: Tensor, scale: float, window: int | None
    ) -> Tensor:
        batch = self._batch
        longest, head_size = max(batch.query_lengths), query.shape[2]
        can_attend = batch.horizons is None and head_size <= LARGEST_HEAD and head_size % 8 == 0
        if can_attend and entries is not None and batch.query_lengths == batch.context_lengths:
            stored, most_keys, pages = entries, longest, {}
        elif can_attend and not window and cache.shape[1] % PAGE_TOKENS == 0:
            stored, most_keys = cache, batch.block_tables.shape[1] * cache.shape[1]
            pages = self._pages
        else:
            return super()._attend(query, entries, cache, scale, window)
        key, value = stored.unbind(-3)
        output: Tensor = varlen_attn(  # type: ignore[assignment]
            query,
            key,
            value,
            self._starts,
            self._starts,  # of the keys, unless `seqused_k` is given
            longest,
            most_keys,
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            enable_gqa=True,
            **pages,
        )
        return output

    @cached_property
    def _starts(self) -> Tensor:
        return self._batch.query_starts.int()

    @cached_property
    def _pages(self) -> dict[str, Any]:
        tables, lengths = self._batch.block_tables.int(), self._batch.context_ends.int()
        return {"block_table": tables, "seqused_k": lengths}
