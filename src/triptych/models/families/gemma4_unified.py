"""Gemma 4 12B, which has no towers: one layer embeds each patch of pixels, or of samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers.utils import is_torchvision_available

from triptych import v1 as pb
from triptych.memory.layout import FullKv, LayerCache
from triptych.models.encoders.encoder import Features
from triptych.models.encoders.pixels import PIXELS, upload
from triptych.models.encoders.placeholders import Placeholders, SampledVideo
from triptych.models.families.gemma4 import Gemma4, Gemma4Audio, Gemma4Images, Gemma4Video
from triptych.models.processor import load_processor


def longest_image(config: Any) -> int:
    """In transformers an image's tokens see each other even past the window, which ours do not."""
    text = config.text_config
    sees_whole_images = text.use_bidirectional_attention == "vision"
    return int(text.sliding_window if sees_whole_images else text.max_position_embeddings)


def check_within_window(rows: int, config: Any) -> None:
    if rows > (most := longest_image(config)):
        raise ValueError(
            f"its {rows} tokens are more than the model's window of {most}; lower max_soft_tokens"
        )


class UnifiedImages(Gemma4Images):
    """Gemma 4 12B's images, each of whose patches is one token."""

    def _frame(self, rows: int) -> Placeholders:
        check_within_window(rows, self.config)
        return super()._frame(rows)

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Placeholders | None:
        is_possible = rows <= longest_image(self.config)
        return super().expand_embeddings(rows, stored_grid) if is_possible else None

    def fits(self, image: pb.ImageLayout, token_ids: Sequence[int]) -> bool:
        return super().fits(image, token_ids) and image.spans[0].count <= longest_image(self.config)

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        pixels = inputs[PIXELS]
        output = model.model.embed_vision(pixels, upload(inputs["positions"], pixels.device))
        return [(rows,) for rows in output.pooler_output.split(inputs["lengths"].tolist())]


class UnifiedVideo(Gemma4Video):
    """Gemma 4 12B's videos."""

    hf_name = "Gemma4UnifiedVideoProcessor"

    def _group_rows(self, video: SampledVideo) -> int:
        check_within_window(rows := super()._group_rows(video), self.config)
        return rows

    def _fits(self, layout: pb.ImageLayout) -> bool:
        longest = longest_image(self.config)
        return super()._fits(layout) and all(span.count <= longest for span in layout.spans)


class UnifiedAudio(Gemma4Audio):
    """Gemma 4 12B's audio."""

    @property
    def most_samples(self) -> int:
        """The processor would take any length, but this is what it declares the model to hear."""
        per_token = self.processor.feature_extractor.audio_samples_per_token
        return int(self.processor.audio_seq_length * per_token)


class Gemma4Unified(Gemma4):
    """The family of Gemma 4 12B."""

    title = "Gemma 4 12B"
    model_types = ("gemma4_unified",)
    encoder_classes = (UnifiedImages, UnifiedVideo, UnifiedAudio)
    language_models = ("gemma4_unified_text",)
    encoder_modules = ("embed_vision", "embed_audio")
    runs_on_sglang = False

    @cached_property
    def processor(self) -> Any:
        if is_torchvision_available():
            return load_processor(self._folder, self.config)
        # Its own image processor needs torch. A gateway only measures, which the two do alike.
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        return load_processor(self._folder, self.config, images=Gemma4ImageProcessorPil)

    @property
    def layer_caches(self) -> list[LayerCache]:
        is_bidirectional = self.config.text_config.use_bidirectional_attention == "vision"
        return [
            replace(each, is_bidirectional=is_bidirectional) if isinstance(each, FullKv) else each
            for each in super().layer_caches
        ]
