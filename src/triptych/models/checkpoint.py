"""A model's files, and what can be read from them without loading weights."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import llguidance.hf
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from llguidance import LLTokenizer
from transformers import AutoConfig

from triptych.errors import StartupError
from triptych.models.digests import digest_config, digest_sampled_weights, digest_whole_weights
from triptych.models.families.registry import check_servable, family_for
from triptych.models.generation import end_token_ids, read_generation_config, sampling_defaults
from triptych.models.weight_files import check_has_no_adapter, find_unused_files, find_weight_files

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]


class Checkpoint:
    """A model's configuration, family and files, opened from a folder or a hub name.

    Weights are downloaded only when `weight_files` is read.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        with disable_progress_bars():
            self.folder = self._fetch(SMALL_FILES)
        check_has_no_adapter(self.folder, name)
        family_class = family_for(self._model_type())
        self.config = AutoConfig.from_pretrained(self.folder)
        check_servable(self.config)
        configs = self.config, self.config.text_config
        if any(getattr(each, "quantization_config", None) for each in configs):
            raise StartupError("quantised checkpoints are not supported")
        self.family = family_class(self.folder, self.config)
        self.context_tokens: int = self.config.text_config.max_position_embeddings
        self.vocabulary_size: int = self.config.text_config.vocab_size
        self._generation = read_generation_config(self.folder)
        self.sampling_defaults = sampling_defaults(self._generation)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The tokens that end an answer. Finding them loads the processor."""
        token_ids = end_token_ids(self._generation, self.family.processor)
        # A tokenizer may have more tokens than the model has logits.
        return frozenset(each for each in token_ids if each < self.vocabulary_size)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """The bytes of every token, as llguidance reads them. Building it takes seconds."""
        tokenizer = self.family.processor.tokenizer
        size = max(self.vocabulary_size, len(tokenizer))
        return llguidance.hf.from_tokenizer(tokenizer, size, sorted(self.eos_token_ids) or None)

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that transformers loads the weights from."""
        folder = self._fetch([*SMALL_FILES, "*.safetensors"])
        return find_weight_files(folder, self.config)

    @cached_property
    def unused_weight_files(self) -> list[Path]:
        return find_unused_files(self.weight_files)

    @cached_property
    def config_digest(self) -> str:
        return digest_config(self.folder)

    @cached_property
    def weights_digest(self) -> str:
        """A hash of each tensor's start. It covers unused files too, as it did when released."""
        return digest_sampled_weights(sorted([*self.weight_files, *self.unused_weight_files]))

    @cached_property
    def whole_weights_digest(self) -> str:
        """A hash of every byte of the weights."""
        return digest_whole_weights(self.weight_files)

    def _model_type(self) -> str | None:
        try:
            config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read the config.json of {self.name}: {error}") from error
        return config.get("model_type")

    def _fetch(self, patterns: list[str]) -> Path:
        """Return the model's folder, after downloading the matching files if it is on the hub."""
        if (folder := Path(self.name).expanduser()).is_dir():
            return folder
        # Weights come from the revision that the small files came from.
        revision = self.folder.name if hasattr(self, "folder") else None
        try:
            return Path(
                snapshot_download(
                    self.name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
                )
            )
        except Exception as error:  # the hub client raises its own, httpx's and the system's
            raise StartupError(
                f"{self.name} is not a folder, and cannot be fetched from the hub: {error}"
            ) from error
