"""A model's files, and what can be read from them without loading weights."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import llguidance.hf
from llguidance import LLTokenizer
from transformers import AutoConfig

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.models.adapter import ADAPTER_CONFIG, Adapter
from triptych.models.digests import (
    digest_config,
    digest_sampled_weights,
    digest_text,
    digest_whole_weights,
    with_adapter,
)
from triptych.models.families.registry import architecture_of, check_servable, family_for
from triptych.models.generation import end_token_ids, read_generation_config, sampling_defaults
from triptych.models.hub import Snapshot
from triptych.models.pooling import MODULES_FILE, Pooling, read_pooling
from triptych.models.weight_files import find_unused_files, find_weight_files, weight_file_names
from triptych.protocol.version import PROTOCOL_VERSION
from triptych.settings import RunnerChoice, ServiceSettings

# Where a quantization_config names its method: today, in ModelOpt's, and in early bitsandbytes'.
METHOD_KEYS = {"quant_method", "quant_algo", "quantization", "load_in_4bit", "load_in_8bit"}


class Checkpoint:
    """A model's configuration, family and files, opened from a folder or a hub name.

    If the name is an adapter's, they are those of its base model with the adapter applied. Weights
    are downloaded only when `weight_files` is read.
    """

    @classmethod
    def from_settings(cls, settings: ServiceSettings) -> Self:
        return cls(settings.model, settings.revision, settings.max_model_len, settings.runner)

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        max_model_len: int | None = None,
        runner: RunnerChoice = "auto",
    ) -> None:
        self.name = name
        snapshot = Snapshot(name, revision)
        self.commit = snapshot.commit
        if revision and not self.commit:
            raise StartupError(f"--revision is for a model on the hub, but {name} is a folder")
        self.adapter = Adapter(snapshot) if (snapshot.folder / ADAPTER_CONFIG).exists() else None
        self._base = self.adapter.base if self.adapter else snapshot
        self.folder = self.adapter.link_model_folder() if self.adapter else snapshot.folder
        family_class = family_for(self._model_type())
        self.config = AutoConfig.from_pretrained(self.folder)
        check_servable(self.config)
        self.family = family_class(self.folder, self.config)
        if self.quantisation and not self.quantisation.keys() & METHOD_KEYS:
            raise StartupError(
                f"{name} is quantised, but its quantization_config names no quant_method, as in "
                "MLX's checkpoints. Neither back end loads those; choose another release of it"
            )
        self.pooling = self._pooling(snapshot.folder, runner)
        self.context_tokens = self._context_tokens(max_model_len)
        self.vocabulary_size: int = self.family.text_config.vocab_size
        self._generation = {} if self.pooling else read_generation_config(self.folder)
        self.sampling_defaults = sampling_defaults(self._generation)

    @property
    def task(self) -> str:
        return self.pooling.task if self.pooling else "generate"

    @property
    def stages(self) -> list["pb.Stage.ValueType"]:
        """Those that this model has any work for."""
        encoder = [pb.STAGE_ENCODER] if self.family.encoder_classes else []
        return [*encoder, pb.STAGE_PREFILL, *([] if self.pooling else [pb.STAGE_DECODE])]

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

    @property
    def quantisation(self) -> dict[str, Any]:
        """The config's `quantization_config`, which is empty if it has none."""
        configs = self.config, self.family.text_config
        found = (getattr(each, "quantization_config", None) for each in configs)
        return next(filter(None, found), {})

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that transformers loads the weights from. An adapter's is not among them."""
        self._base.fetch(*weight_file_names(self._base.folder, self.config))
        return find_weight_files(self._base.folder, self.config)

    @cached_property
    def weights_folder(self) -> Path:
        """The folder to give to `from_pretrained`, which is `folder` once the weights are in it."""
        for file in self.weight_files:
            if self.adapter:
                (self.folder / file.name).symlink_to(file.absolute())
        return self.folder

    @cached_property
    def unused_weight_files(self) -> list[Path]:
        return find_unused_files(self.weight_files)

    @cached_property
    def config_digest(self) -> str:
        digest = digest_config(self.folder)
        return self.adapter.add_config_to(digest) if self.adapter else digest

    @cached_property
    def pairing_digest(self) -> str:
        """What a gateway and its workers must have in common, besides the weights."""
        return digest_text(f"{self.config_digest} {PROTOCOL_VERSION} {self.pooling}")

    @cached_property
    def weights_origins(self) -> list[str]:
        """Names for exactly these weights, found without downloading the base model's.

        A folder that has only a model's small files gives none.
        """
        if self._base.commit:
            return [self._with_adapter(each) for each in self._base.weights_origins()]
        return [self.whole_weights_digest] if any(self._base.folder.glob("*.safetensors")) else []

    @cached_property
    def weights_digest(self) -> str:
        """A hash of each tensor's start. Stored files hold it, so it covers unused files too."""
        files = sorted([*self.weight_files, *self.unused_weight_files])
        return self._with_adapter(digest_sampled_weights(files))

    @cached_property
    def whole_weights_digest(self) -> str:
        """A hash of every byte of the weights."""
        return self._with_adapter(digest_whole_weights(self.weight_files))

    def _with_adapter(self, digest: str) -> str:
        return with_adapter(digest, self.adapter.digest if self.adapter else "")

    def _pooling(self, own_folder: Path, runner: RunnerChoice) -> Pooling | None:
        folders = [
            each for each in (own_folder, self._base.folder) if (each / MODULES_FILE).exists()
        ]
        is_headless = not self.family.encoder_classes and architecture_of(self.config).endswith(
            "Model"
        )
        if runner == "generate" or (runner == "auto" and not (folders or is_headless)):
            return None
        # Such code often makes the attention see both ways, and leaves no other trace of that.
        if "AutoModel" in (getattr(self.config, "auto_map", None) or {}):
            raise StartupError(f"{self.name} embeds by its makers' own code, which is never run")
        return read_pooling(folders[0]) if folders else Pooling()

    def _context_tokens(self, max_model_len: int | None) -> int:
        own: int = self.family.text_config.max_position_embeddings
        if max_model_len and max_model_len > own:
            raise StartupError(
                f"--max-model-len is {max_model_len}, but the context of {self.name} is only {own} "
                "tokens. Lower it, or leave it out"
            )
        return max_model_len or own

    def _model_type(self) -> str | None:
        try:
            config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(
                f"cannot read the config.json of {self._base.name}: {error}"
            ) from error
        return config.get("model_type")
