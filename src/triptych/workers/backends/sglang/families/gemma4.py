"""SGLang's Gemma 4, reading placeholders as transformers does."""

from typing import Any

import torch
from sglang.srt.models import gemma4_mm
from torch import Tensor


class Gemma4ForConditionalGeneration(gemma4_mm.Gemma4ForConditionalGeneration):  # type: ignore[misc]
    """A placeholder is read as padding, even one that the model has generated."""

    def forward(self, input_ids: Tensor, *arguments: Any, **options: Any) -> Any:
        config = self.config
        for placeholder in (config.image_token_id, config.video_token_id, config.audio_token_id):
            input_ids = input_ids.masked_fill(input_ids == placeholder, self._pad_id)
        return super().forward(input_ids, *arguments, **options)

    def get_per_layer_inputs(self, input_ids: Tensor) -> Any:
        """SGLang marks an embedding's place with an id past the vocabulary, and reads that as 0."""
        return super().get_per_layer_inputs(
            torch.where(input_ids < self.vocab_size, input_ids, self._pad_id)
        )

    @property
    def _pad_id(self) -> int:
        return int(self.config.text_config.pad_token_id)


EntryClass = Gemma4ForConditionalGeneration
