"""A PEFT adapter's files, and its base model's. Imports no torch: the gateway uses it too."""

import atexit
import json
import shutil
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from triptych.errors import StartupError
from triptych.models.digests import digest_text, digest_whole_weights
from triptych.models.hub import Snapshot
from triptych.models.weight_files import HOW_TO_MERGE, INDEX_FILE, SINGLE_FILE, read_header

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# The kinds whose merged weights are tested against peft's own unmerged model.
MERGED_KINDS = ("LORA", "LOHA", "LOKR", "IA3")
# Each makes a LoRA more than a fixed change to the base model's own layers.
UNMERGEABLE_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
)
# The others, such as PiSSA and LoftQ, train against base weights that they have changed.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")

VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json"}
TOKENIZER_FILES = VOCABULARY_FILES | {
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
}
TEMPLATE_FILES = {"chat_template.jinja", "chat_template.json", "additional_chat_templates"}
OTHER_OVERRIDES = {
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
}


class Adapter:
    """A fine-tune that was saved as changes to a base model, which lies beside it or elsewhere."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.config_file = snapshot.folder / ADAPTER_CONFIG
        self.options = _read_json(self.config_file)
        self._check_can_be_merged()
        self.base = snapshot if _has_base_weights(snapshot) else self._open_base()

    @cached_property
    def weights_file(self) -> Path:
        self._snapshot.fetch(ADAPTER_WEIGHTS)
        file = self._snapshot.folder / ADAPTER_WEIGHTS
        if not file.exists():
            raise StartupError(
                f"{self._snapshot.name} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}. Save the "
                "adapter again with peft, which writes safetensors"
            )
        read_header(file)
        return file

    @cached_property
    def digest(self) -> str:
        """A hash of the adapter's configuration and of every byte of its weights."""
        return digest_whole_weights([self.config_file, self.weights_file])

    def add_config_to(self, config_digest: str) -> str:
        return digest_text(f"{config_digest} {json.dumps(self.options, sort_keys=True)}")

    def link_model_folder(self) -> Path:
        """Make a folder of links to the base model's small files, or the adapter's in their place.

        transformers reads a processor from one folder. This one has no adapter in it, because
        `from_pretrained` would attach that in its own way, which skips weights that fit nowhere.
        """
        own = {file.name: file for file in self._snapshot.folder.iterdir()}
        files = {file.name: file for file in self.base.folder.iterdir()}
        for name in _shadowed_files(own):
            files.pop(name, None)
        for name in own.keys() & (TOKENIZER_FILES | TEMPLATE_FILES | OTHER_OVERRIDES):
            files[name] = own[name]
        folder = Path(tempfile.mkdtemp(prefix="triptych-adapter-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for name, file in files.items():
            if name != ADAPTER_CONFIG and file.suffix != ".safetensors":
                (folder / name).symlink_to(file.absolute())
        return folder

    def _check_can_be_merged(self) -> None:
        options = self.options
        if (kind := options.get("peft_type")) not in MERGED_KINDS:
            problem = f"its peft_type is {kind}, and not one of {', '.join(MERGED_KINDS)}"
        elif unmergeable := [name for name in UNMERGEABLE_OPTIONS if options.get(name)]:
            problem = f"it sets {unmergeable[0]}"
        elif (start := options.get("init_lora_weights", True)) not in PLAIN_INITIALISATIONS:
            problem = f"init_lora_weights={start!r} may have changed the base weights"
        else:
            return
        raise StartupError(
            f"cannot merge the adapter in {self.config_file}: {problem}. {HOW_TO_MERGE}, if peft "
            "can merge it"
        )

    def _open_base(self) -> Snapshot:
        where = f"base_model_name_or_path in {self.config_file}"
        name = self.options.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise StartupError(f"the adapter names no base model. Set {where}")
        try:
            base = Snapshot(name, self.options.get("revision"))
        except StartupError as error:
            raise StartupError(f"cannot open the base model ({where}): {error}") from error
        if (base.folder / ADAPTER_CONFIG).exists():
            raise StartupError(
                f"the base model ({where}) has an adapter of its own. {HOW_TO_MERGE} as the base"
            )
        return base


def _has_base_weights(snapshot: Snapshot) -> bool:
    """A config.json alone does not tell, since some trainers save one with the adapter."""
    config = snapshot.folder / "config.json"
    if not config.exists():
        return False
    if (snapshot.folder / INDEX_FILE).exists() or "transformers_weights" in _read_json(config):
        return True
    snapshot.fetch(SINGLE_FILE)
    return (snapshot.folder / SINGLE_FILE).exists()


def _shadowed_files(own: dict[str, Path]) -> set[str]:
    """The base model's files that transformers would prefer to the adapter's, or mix with them."""
    shadowed = set()
    if own.keys() & VOCABULARY_FILES:
        shadowed |= TOKENIZER_FILES
    if "preprocessor_config.json" in own:
        shadowed.add("processor_config.json")
    tokenizer = _read_json(own["tokenizer_config.json"]) if "tokenizer_config.json" in own else {}
    if own.keys() & TEMPLATE_FILES or tokenizer.get("chat_template"):
        shadowed |= TEMPLATE_FILES
    return shadowed


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {file}: {error}") from error
