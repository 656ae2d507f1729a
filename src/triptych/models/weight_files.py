"""Finds the files that transformers would read a checkpoint's weights from."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from triptych.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# What each rank of a distributed run saves. transformers prefers these to any other weights.
RANK_FILES = "shard-?????-model-?????-of-?????.safetensors"
HOW_TO_MERGE = (
    "Merge it into its base model with peft's merge_and_unload(), save the result and its "
    "processor to a new folder, and serve that"
)


class StoredTensor(NamedTuple):
    """What a safetensors header says of one tensor."""

    dtype: str  # as safetensors names it, such as BF16 or F8_E4M3
    shape: list[int]

    @property
    def size_bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # only BOOL has none
        return math.prod(self.shape) * int(bits[0] if bits else 8) // 8


def weight_file_names(folder: Path, config: Any) -> list[str]:
    """What to download, once any index is in `folder`. Some models have a second copy beside it."""
    entries = _entry_names(config)
    indexes = [folder / name for name in entries if name.endswith(".index.json")]
    shards = (shards_in(folder, index) for index in indexes if index.is_file())
    return [*entries, *(file.name for files in shards for file in files)]


def _entry_names(config: Any) -> list[str]:
    named = getattr(config, "transformers_weights", None)
    return [named] if named else [SINGLE_FILE, INDEX_FILE]


def find_weight_files(folder: Path, config: Any) -> list[Path]:
    """The files that `from_pretrained` loads. A folder may hold others, from an earlier save."""
    if any(folder.glob(RANK_FILES)):
        raise StartupError(
            f"{folder} has the shards of a distributed run, which are not supported. "
            "Load it with transformers, save it to a new folder, and serve that"
        )
    candidates = _entry_names(config)
    entry = next((folder / name for name in candidates if (folder / name).is_file()), None)
    if entry is None:
        raise StartupError(f"{folder} has no .safetensors weights in {' or '.join(candidates)}")
    files = shards_in(folder, entry) if entry.name.endswith(".index.json") else [entry]
    if not files:
        raise StartupError(f"{entry} lists no weights")
    for file in files:
        if file.parent != folder:
            raise StartupError(f"{file} must lie beside config.json, and not in another folder")
        # peft renames each layer that it wraps, so these weights would be left out of the model.
        if any(".base_layer." in name for name in read_header(file)):
            raise StartupError(f"{file} was saved with an adapter still attached. {HOW_TO_MERGE}")
    return files


def find_unused_files(weight_files: list[Path]) -> list[Path]:
    """The whole safetensors files that lie beside the weights, and that transformers ignores."""
    unused = []
    for file in sorted(set(weight_files[0].parent.glob("*.safetensors")) - set(weight_files)):
        with suppress(StartupError):  # as for the "._" file that macOS writes beside a copy
            read_header(file)
            unused.append(file)
    return unused


def read_headers(files: list[Path]) -> dict[str, StoredTensor]:
    return {name: tensor for file in files for name, tensor in read_header(file).items()}


def read_header(file: Path) -> dict[str, StoredTensor]:
    """Read a safetensors file's header, and check it against the file's length."""
    try:
        opened: Any = safe_open(file, "numpy")
        slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{file} is missing, damaged or incomplete: {error}") from error
    return {name: StoredTensor(each.get_dtype(), each.get_shape()) for name, each in slices.items()}


def shards_in(folder: Path, index: Path) -> list[Path]:
    try:
        file_names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(file_names)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read the weight_map in {index}: {error}") from error
