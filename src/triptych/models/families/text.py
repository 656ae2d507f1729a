"""The language models that come without a tower."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

from transformers import AutoTokenizer

from triptych.errors import StartupError
from triptych.models.families.qwen3_5 import Qwen35
from triptych.models.family import Family


class TextOnly(Family):
    """A family that has no encoder, and whose processor is only a tokenizer."""

    title = "Llama/Qwen2/Qwen3"
    model_types = language_models = ("llama", "qwen2", "qwen3")
    encoder_modules = ()
    language_module = ""
    refused_options = ("use_bidirectional_attention",)

    @cached_property
    def processor(self) -> Any:
        try:
            tokenizer = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot load the tokenizer in {self._folder}: {error}") from error
        return SimpleNamespace(tokenizer=tokenizer, chat_template=None, image_token=None)


class Qwen35Text(TextOnly):
    """Qwen3.5's language model, saved by itself."""

    title = "Qwen3.5 (text)"
    model_types = language_models = Qwen35.language_models  # type: ignore[assignment]
    fits_native_step = False
    layer_caches = Qwen35.layer_caches
