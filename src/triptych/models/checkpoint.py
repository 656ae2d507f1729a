"""A model's files, and what can be read from them without loading weights."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import llguidance.hf
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from llguidance import LLTokenizer
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, GenerationConfig

from triptych.errors import StartupError
from triptych.models.families.registry import check_servable, family_for

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
DIGESTED_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
]
SAMPLING_DEFAULTS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]
# `generate` would apply these and we do not, so our answers would differ from its.
UNSUPPORTED_GENERATION = [
    "bad_words_ids",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
]


class Checkpoint:
    """A model's configuration, family and files, opened from a folder or a hub name.

    Weights are downloaded only when `weight_files` is read.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        with disable_progress_bars():
            self.folder = self._fetch(SMALL_FILES)
        family_class = family_for(self._model_type())
        self.config = AutoConfig.from_pretrained(self.folder)
        check_servable(self.config)
        self.family = family_class(self.folder, self.config)
        self.context_tokens: int = self.config.text_config.max_position_embeddings
        self.vocabulary_size: int = self.config.text_config.vocab_size

        generation = self._generation_config()
        if unsupported := [key for key in UNSUPPORTED_GENERATION if generation.get(key)]:
            raise StartupError(
                f"the generation config of {name} sets {', '.join(unsupported)}, which is not "
                "supported"
            )
        self.sampling_defaults = {
            key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None
        }
        eos = generation.get("eos_token_id", [])
        self.eos_token_ids = frozenset([eos] if isinstance(eos, int) else eos)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """The bytes of every token, as llguidance reads them. Building it takes seconds."""
        tokenizer = self.family.processor.tokenizer
        size = max(self.vocabulary_size, len(tokenizer))
        return llguidance.hf.from_tokenizer(tokenizer, size, sorted(self.eos_token_ids) or None)

    @cached_property
    def weight_files(self) -> list[Path]:
        folder = self._fetch([*SMALL_FILES, "*.safetensors"])
        files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise StartupError(f"{self.name} has no .safetensors weights")
        for file in files:
            try:
                safe_open(file, "numpy")  # checks the header against the file's length
            except (OSError, SafetensorError) as error:
                raise StartupError(f"{file} is damaged or incomplete: {error}") from error
        return files

    @cached_property
    def config_digest(self) -> str:
        digest = hashlib.sha256()
        for path in (self.folder / name for name in DIGESTED_FILES):
            digest.update(path.read_bytes() if path.exists() else b"-")
        return digest.hexdigest()[:32]

    @cached_property
    def weights_digest(self) -> str:
        """A hash of each tensor's start, which tells fine-tunes apart without reading gigabytes.

        Users' embedding files hold this, so its value must not change between releases.
        """
        digest = hashlib.sha256()
        for path in self.weight_files:
            with path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(8), "little")
                header = file.read(header_bytes)
                digest.update(header)
                for tensor in json.loads(header).values():
                    start, end = tensor.get("data_offsets", (0, 0))
                    file.seek(8 + len(header) + start)
                    digest.update(file.read(min(end - start, 4096)))
        return digest.hexdigest()[:32]

    def _model_type(self) -> str | None:
        try:
            config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read the config.json of {self.name}: {error}") from error
        return config.get("model_type")

    def _generation_config(self) -> dict[str, Any]:
        if (self.folder / "generation_config.json").exists():
            return dict(GenerationConfig.from_pretrained(self.folder).to_diff_dict())
        return dict(GenerationConfig.from_model_config(self.config).to_diff_dict())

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
