"""Gemma 4: an image keeps its shape within a budget of tokens, and most layers have a window."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.media.expansion import Expansion
from triptych.memory.layout import FullKv, LayerCache, SharedKv, WindowKv
from triptych.models.family import Family, Features

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

BUDGETS = (1120, 560, 280, 140, 70)  # the only ones that the processor accepts
LOW_DETAIL_TOKENS, MOST_IMAGE_TOKENS = min(BUDGETS), max(BUDGETS)


class Gemma4(Family):
    """The Gemma 4 family, dense or with experts. Its audio tower is never loaded."""

    title = "Gemma 4"
    model_types = ("gemma4",)
    language_models = ("gemma4_text",)
    vision_modules = ("vision_tower", "embed_vision")
    unused_modules = ("audio_tower", "embed_audio")
    fits_fused_steps = False
    option_names = ("max_soft_tokens",)

    def _apply_options(self, options: pb.ProcessorOptions) -> None:
        super()._apply_options(options)
        if self._budget(low_detail=False) not in BUDGETS:
            raise ValueError(f"max_soft_tokens must be one of {', '.join(map(str, BUDGETS))}")

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        for budget in BUDGETS:
            if budget < self._budget(low_detail=False):
                yield pb.ProcessorOptions(max_soft_tokens=budget)

    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        wide, tall = self.resized_size(width, height, low_detail)
        processor = self.processor.image_processor
        token_side = processor.patch_size * processor.pooling_kernel_size
        return self._frame(wide * tall // token_side**2)

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import (
            get_aspect_ratio_preserving_size,
        )

        processor = self.processor.image_processor
        pooling = processor.pooling_kernel_size
        most_patches = self._budget(low_detail) * pooling**2
        tall, wide = get_aspect_ratio_preserving_size(
            height, width, processor.patch_size, most_patches, pooling
        )
        return wide, tall

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Expansion | None:
        return self._frame(rows) if rows <= MOST_IMAGE_TOKENS else None

    def _frame(self, rows: int) -> Expansion:
        frame = self.processor.boi_token, self.processor.eoi_token
        start, end = self.processor.tokenizer.convert_tokens_to_ids(frame)
        return Expansion([start, *[self.image_token_id] * rows, end], rows)

    def _budget(self, low_detail: bool) -> int:
        return LOW_DETAIL_TOKENS if low_detail else self.processor.image_processor.max_soft_tokens

    def fits(self, image: pb.ImageLayout, token_ids: Sequence[int]) -> bool:
        span = image.spans[0]
        return (
            super().fits(image, token_ids)
            and len(image.spans) == 1
            and span.count <= MOST_IMAGE_TOKENS
            # transformers would take two images that touch for one, whose tokens see each other.
            and (span.start == 0 or token_ids[span.start - 1] != self.image_token_id)
        )

    def _tower_pixels(self, width: int, height: int, low_detail: bool) -> int:
        """The processor pads every image to its whole budget."""
        processor = self.processor.image_processor
        token_side: int = processor.patch_size * processor.pooling_kernel_size
        return self._budget(low_detail) * token_side**2

    def preprocess(self, pictures: list[Image], low_detail: bool) -> Any:
        """The patches are flat, so that images with any budgets can lie end to end in a batch."""
        inputs = self.processor.image_processor(
            pictures, max_soft_tokens=self._budget(low_detail), return_tensors="pt"
        )
        positions = inputs["image_position_ids"]
        return {
            "patches": inputs["pixel_values"].flatten(0, 1),
            "positions": positions.flatten(0, 1),
            "lengths": positions.new_full((len(pictures),), positions.shape[1]),
        }

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        lengths = inputs["lengths"].tolist()
        batch = {
            "pixel_values": _pad_and_stack(inputs["patches"], lengths, padding=0),
            "image_position_ids": _pad_and_stack(inputs["positions"], lengths, padding=-1),
        }
        return super().embed(model, batch)

    @property
    def layer_caches(self) -> list[LayerCache]:
        text = self.config.text_config
        if text.use_bidirectional_attention == "all":
            raise StartupError('use_bidirectional_attention "all" is not supported')
        sees_whole_images = text.use_bidirectional_attention == "vision"
        caches: list[LayerCache] = []
        last_to_store: dict[str, int] = {}  # by type of layer
        for index, layer_type in enumerate(text.layer_types):
            if text.kv_sharing_modes[index] == "reuse":
                caches.append(SharedKv(last_to_store[layer_type]))
                continue
            last_to_store[layer_type] = index
            layer = text.per_layer_config[index]
            shape = layer.num_key_value_heads, layer.head_dim
            if layer_type == "sliding_attention":
                bidirectional_tokens = MOST_IMAGE_TOKENS if sees_whole_images else 0
                caches.append(WindowKv(*shape, text.sliding_window, bidirectional_tokens))
            else:
                caches.append(FullKv(*shape))
        return caches

    def embed_tokens(self, decoder: Any, token_ids: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """A placeholder is read as padding, even one that the model has generated."""
        config = self.config
        for placeholder in (config.image_token_id, config.video_token_id, config.audio_token_id):
            if placeholder is not None:
                token_ids = token_ids.masked_fill(
                    token_ids == placeholder, config.text_config.pad_token_id
                )
        arguments = {}
        if config.text_config.hidden_size_per_layer_input:
            arguments["per_layer_inputs"] = decoder.get_per_layer_inputs(token_ids.unsqueeze(0))
        return decoder.embed_tokens(token_ids), arguments

    def cap_logits(self, logits: Tensor) -> Tensor:
        cap: float | None = self.config.text_config.final_logit_softcapping
        return logits if cap is None else (logits / cap).tanh() * cap


def _pad_and_stack(flat: Tensor, lengths: list[int], padding: int) -> Tensor:
    """Turn images that lie end to end into `[images, most patches, width]`."""
    stacked = flat.new_full((len(lengths), max(lengths), flat.shape[1]), padding)
    for padded, image in zip(stacked, flat.split(lengths), strict=True):
        padded[: len(image)] = image
    return stacked
