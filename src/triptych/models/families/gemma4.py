"""Gemma 4: an image keeps its shape within a budget of tokens, and most layers have a window."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.media.headers import VideoHeader
from triptych.memory.layout import FullKv, LayerCache, SharedKv, WindowKv
from triptych.models.encoders.audio import AudioEncoder
from triptych.models.encoders.encoder import Encoder, Features, Tile
from triptych.models.encoders.image import ImageEncoder
from triptych.models.encoders.pixels import AS_BYTES, PIXELS, Normalisation, upload
from triptych.models.encoders.placeholders import Placeholders, SampledVideo
from triptych.models.encoders.video import Frame, VideoEncoder, channels_first
from triptych.models.family import Family

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

MOST_IMAGE_TOKENS = 1120  # for an image or a frame
BUDGETS = (MOST_IMAGE_TOKENS, 560, 280, 140, 70)  # the only ones that the processor accepts
LOW_DETAIL_TOKENS = min(BUDGETS)


class Gemma4Images(ImageEncoder):
    """Gemma 4's images, which keep their shape within a budget of tokens."""

    option_names = ("max_soft_tokens",)

    def _apply_options(self, options: pb.ProcessorOptions) -> None:
        super()._apply_options(options)
        if self._budget(low_detail=False) not in BUDGETS:
            raise ValueError(f"max_soft_tokens must be one of {', '.join(map(str, BUDGETS))}")

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        for budget in BUDGETS:
            if budget < self._budget(low_detail=False):
                yield pb.ProcessorOptions(max_soft_tokens=budget)

    def _expand(self, width: int, height: int, low_detail: bool) -> Placeholders:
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

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Placeholders | None:
        return self._frame(rows) if rows <= MOST_IMAGE_TOKENS else None

    def _frame(self, rows: int) -> Placeholders:
        frame = self.processor.boi_token, self.processor.eoi_token
        start, end = self.processor.tokenizer.convert_tokens_to_ids(frame)
        return Placeholders([start, *[self.token_id] * rows, end], rows)

    def _budget(self, low_detail: bool) -> int:
        return LOW_DETAIL_TOKENS if low_detail else self.processor.image_processor.max_soft_tokens

    def fits(self, image: pb.ImageLayout, token_ids: Sequence[int]) -> bool:
        span = image.spans[0]
        return (
            super().fits(image, token_ids)
            and len(image.spans) == 1
            and span.count <= MOST_IMAGE_TOKENS
            # transformers would take two images that touch for one, whose tokens see each other.
            and (span.start == 0 or token_ids[span.start - 1] != self.token_id)
        )

    def _tower_pixels(self, width: int, height: int, low_detail: bool) -> int:
        """The processor pads every image to its whole budget."""
        processor = self.processor.image_processor
        token_side: int = processor.patch_size * processor.pooling_kernel_size
        return self._budget(low_detail) * token_side**2

    def preprocess(self, images: list[Image], low_detail: bool) -> Any:
        inputs = self.processor.image_processor(
            images, max_soft_tokens=self._budget(low_detail), return_tensors="pt", **AS_BYTES
        )
        return flat_patches(inputs["pixel_values"], inputs["image_position_ids"])

    def normalised(self, pixels: Tensor, normalisation: Normalisation) -> Tensor:
        return normalisation(pixels.view(-1, 3, 1)).view(pixels.shape)

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        """Only images of equal length share a pass, so nothing is padded.

        transformers would mask the padding, which FlashAttention cannot, and wait to remove it.
        """
        runs = [(len(list(equal)), length) for length, equal in groupby(inputs["lengths"].tolist())]
        sizes = [count * length for count, length in runs]
        pixels, positions = inputs[PIXELS], upload(inputs["positions"], inputs[PIXELS].device)
        return [
            (rows,)
            for run, *parts in zip(runs, pixels.split(sizes), positions.split(sizes), strict=True)
            for rows in _embed_unpadded(model.model, *(each.unflatten(0, run) for each in parts))
        ]


class Gemma4Video(VideoEncoder):
    """Gemma 4's videos. The tower reads each frame as it does an image."""

    hf_name = "Gemma4VideoProcessor"
    defaults: ClassVar[dict[str, Any]] = {
        "do_sample_frames": True,
        "num_frames": 32,
        "patch_size": 16,
        "max_soft_tokens": 70,
        "pooling_kernel_size": 3,
    }

    def _pixel_options_in(self, options: pb.ProcessorOptions) -> dict[str, Any]:
        return {"max_soft_tokens": options.max_soft_tokens} if options.max_soft_tokens else {}

    def _count_frames(self, header: VideoHeader) -> int:
        """A video with fewer frames than are wanted gives them all, where transformers fails."""
        settings = self.settings
        wanted = settings.num_frames or header.frames / header.fps * settings.fps
        return max(1, int(min(wanted, header.frames)))

    def _indices(self, header: VideoHeader, count: int) -> NDArray[np.int64]:
        return np.arange(count) * header.frames // count

    def _resized_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import (
            get_aspect_ratio_preserving_size,
        )

        settings = self.settings
        pooling = settings.pooling_kernel_size
        most_patches = settings.max_soft_tokens * pooling**2
        tall, wide = get_aspect_ratio_preserving_size(
            height, width, settings.patch_size, most_patches, pooling
        )
        return wide, tall

    def _group_rows(self, video: SampledVideo) -> int:
        token_side: int = self.settings.patch_size * self.settings.pooling_kernel_size
        return video.resized[0] * video.resized[1] // token_side**2

    def _prompt_inputs(self, video: SampledVideo) -> dict[str, Any]:
        return {"num_soft_tokens_per_video": [self._group_rows(video)]}

    def _fits(self, layout: pb.ImageLayout) -> bool:
        is_within_budget = all(span.count <= MOST_IMAGE_TOKENS for span in layout.spans)
        return super()._fits(layout) and is_within_budget

    def preprocess(self, frames: Sequence[Frame], video: SampledVideo) -> Tile:
        inputs = self._run_hf(channels_first(frames))
        return flat_patches(inputs["pixel_values_videos"], inputs["video_position_ids"])


class Gemma4Audio(AudioEncoder):
    """The audio of the Gemma 4 sizes that have an audio tower."""

    @property
    def is_present(self) -> bool:
        return bool(self.config.audio_config and self.processor.audio_token)

    @property
    def most_samples(self) -> int:
        extractor = self.processor.feature_extractor
        return int(inspect.signature(extractor).parameters["max_length"].default)

    def count_rows(self, samples: int) -> int:
        counts = self.processor._compute_audio_num_tokens
        return int(counts(range(samples), self.sampling_rate))  # it reads only the length

    def expand(self, rows: int) -> Placeholders:
        processor = self.processor
        text = processor.boa_token + processor.audio_token * rows + processor.eoa_token
        return self._from_text(text)

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        on_device = {name: each.to(model.device) for name, each in inputs.items()}
        output = model.model.get_audio_features(**on_device, return_dict=True)
        return [(output.pooler_output[output.attention_mask],)]


class Gemma4(Family):
    """The Gemma 4 family, dense or with experts. Its smaller sizes have an audio tower too."""

    title = "Gemma 4"
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    encoder_classes: ClassVar[tuple[type[Encoder], ...]] = (Gemma4Images, Gemma4Video, Gemma4Audio)
    language_models = ("gemma4_text",)
    encoder_modules: ClassVar[tuple[str, ...]] = (
        "vision_tower",
        "embed_vision",
        "audio_tower",
        "embed_audio",
    )
    fits_native_step = False
    runs_on_sglang = True

    @property
    def layer_caches(self) -> list[LayerCache]:
        text = self.config.text_config
        if text.use_bidirectional_attention == "all":
            raise StartupError('use_bidirectional_attention "all" is not supported')
        sees_whole_images = text.use_bidirectional_attention == "vision"
        caches: list[LayerCache] = []
        last_to_store: dict[str, int] = {}  # by type of layer
        for index, layer_type in enumerate(text.layer_types):
            if index >= text.num_hidden_layers - text.num_kv_shared_layers:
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
        # The layers that share keys and values read them from the pool, and so are handed none.
        shared = dict.fromkeys(config.text_config.layer_types, (None, None))
        arguments: dict[str, Any] = {"shared_kv_states": shared}
        if getattr(config.text_config, "hidden_size_per_layer_input", 0):
            arguments["per_layer_inputs"] = decoder.get_per_layer_inputs(token_ids.unsqueeze(0))
        return decoder.embed_tokens(token_ids), arguments

    def prepare_decoder(self, decoder: Any) -> None:
        super().prepare_decoder(decoder)
        for layer in decoder.layers:
            layer.self_attn.store_full_length_kv = False

    def cap_logits(self, logits: Tensor) -> Tensor:
        cap: float | None = self.config.text_config.final_logit_softcapping
        return logits if cap is None else (logits / cap).tanh() * cap


def _embed_unpadded(model: Any, pixels: Tensor, positions: Tensor) -> Tensor:
    tower, is_padding = model.vision_tower, positions[..., 0] < 0
    hidden = tower.patch_embedder(pixels, positions, is_padding)
    hidden = tower.encoder(hidden, None, positions).last_hidden_state
    rows = hidden.shape[1] // tower.config.pooling_kernel_size**2
    pooled, _ = tower.pooler(hidden, positions, is_padding, rows)
    if tower.config.standardize:
        pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
    embeddings: Tensor = model.embed_vision(inputs_embeds=pooled.to(hidden.dtype))
    return embeddings


def flat_patches(patches: Tensor, positions: Tensor) -> Tile:
    """Lay images' patches end to end, without the padding that fills their budgets."""
    is_real = positions[..., 0] >= 0
    return {
        PIXELS: patches[is_real],
        "positions": positions[is_real],
        "lengths": is_real.sum(dim=-1).flatten(),
    }
