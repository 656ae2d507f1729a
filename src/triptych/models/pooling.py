"""How an embedding model or a reranker is used, by the files that sentence-transformers saves.

Whatever in them would make its results differ from ours is refused at start.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triptych.errors import InvalidRequest, StartupError

MODULES_FILE = "modules.json"
TEMPLATES_FOLDER = "additional_chat_templates"
NESTED_FILES = ["[0-9]_*/config.json", f"{TEMPLATES_FOLDER}/*.jinja"]
OLDER_MODES = {"pooling_mode_lasttoken": "lasttoken", "pooling_mode_mean_tokens": "mean"}
# The names under which a checkpoint may keep its prompt for each side of a search.
PROMPT_NAMES = {"query": ["query"], "document": ["document", "passage", "corpus"]}


@dataclass(frozen=True)
class Pooling:
    """A model's way from an input to a vector or a score. The defaults are for no files."""

    is_mean: bool = False  # over all tokens, in place of the last token's state
    normalises: bool = True
    score_token_ids: tuple[int, ...] = ()  # a reranker's: that of "yes", and that of "no"
    # How a chat template takes content: "flat" or "structured". Empty if none is applied, and None
    # if the files do not say.
    message_format: str | None = None
    template: str | None = None  # if not the checkpoint's usual one
    template_variables: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""

    @property
    def task(self) -> str:
        return "score" if self.score_token_ids else "embed"

    def prompt_for(self, input_type: str) -> str:
        for name in PROMPT_NAMES.get(input_type, [input_type]):
            if name in self.prompts:
                return self.prompts[name]
        if input_type and input_type not in PROMPT_NAMES:
            known = ", ".join(sorted({*PROMPT_NAMES, *self.prompts}))
            raise InvalidRequest(f"input_type must be one of {known}")
        return self.default_prompt


def read_pooling(folder: Path) -> Pooling:
    """The folder must have a modules.json."""
    try:
        return Pooling(
            **_read_modules(folder), **_read_input_format(folder), **_read_prompts(folder)
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"they lack {error}" if isinstance(error, KeyError) else error
        raise StartupError(f"cannot pool as the files in {folder} say: {reason}") from None


def _read_modules(folder: Path) -> dict[str, Any]:
    modules = json.loads((folder / MODULES_FILE).read_bytes())
    kinds = [_kind_of(each["type"]) for each in modules]
    match kinds:
        case ["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"]:
            config = json.loads((folder / modules[1]["path"] / "config.json").read_bytes())
            return {"is_mean": _is_mean(config), "normalises": "Normalize" in kinds}
        case ["Transformer", "LogitScore"]:
            config = json.loads((folder / modules[1]["path"] / "config.json").read_bytes())
            if config.get("false_token_id") is None:
                raise ValueError("a score without a false_token_id is not supported")
            return {"score_token_ids": (config["true_token_id"], config["false_token_id"])}
    raise ValueError(f"the modules {', '.join(kinds)} are not supported together")


def _kind_of(class_path: str) -> str:
    """A class of the checkpoint's own keeps its whole name, and so matches none."""
    is_standard = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_standard else class_path


def _is_mean(config: dict[str, Any]) -> bool:
    older = [name for name in config if name.startswith("pooling_mode_") and config[name]]
    match config.get("pooling_mode") or [OLDER_MODES.get(name, name) for name in older] or "mean":
        case "lasttoken" | ["lasttoken"]:
            return False
        case "mean" | ["mean"] if config.get("include_prompt", True):
            return True
        case other:
            raise ValueError(f"its {other} is neither the last token nor the mean of all tokens")


def _read_input_format(folder: Path) -> dict[str, Any]:
    config = _optional_json(folder / "sentence_bert_config.json")
    options = config.get("processing_kwargs") or {}
    for name in ("do_lower_case", "query_expansion", "image", "video", "audio"):
        if (config | options).get(name):
            raise ValueError(f"their `{name}` is not supported")
    found: dict[str, Any] = {}
    if "modality_config" in config:
        message = config["modality_config"].get("message")
        found["message_format"] = message.get("format", "structured") if message else ""
        found["template_variables"] = {"add_generation_prompt": False}
    if variables := dict(options.get("chat_template") or {}):
        if template := variables.pop("chat_template", ""):
            is_name = "{" not in template
            file = folder / TEMPLATES_FOLDER / f"{template}.jinja"
            found["template"] = file.read_text("utf-8") if is_name else template
        found["template_variables"] = found.get("template_variables", {}) | variables
    return found


def _read_prompts(folder: Path) -> dict[str, Any]:
    config = _optional_json(folder / "config_sentence_transformers.json")
    if config.get("truncate_dim"):
        raise ValueError("their `truncate_dim` is not supported; a request may set `dimensions`")
    # It saves an empty "query" and "document" whether or not the model has such prompts.
    prompts = {name: text for name, text in (config.get("prompts") or {}).items() if text}
    default = prompts.get(config.get("default_prompt_name"), "")
    return {"prompts": prompts, "default_prompt": default}


def _optional_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}
