"""What a checkpoint says about generating: its default options, and the tokens that end a turn."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from triptych.errors import StartupError
from triptych.models.processor import default_chat_template

SAMPLING_DEFAULTS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]
# `generate` would apply these and we do not, so our answers would differ from its.
# Each has the value, besides null, at which it does nothing.
UNSUPPORTED_OPTIONS: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
# Stands for an answer in a chat template, so that we can see what is written after it.
PROBE = "PROBEANSWER"


def read_generation_config(folder: Path) -> dict[str, Any]:
    """The options that `generate` would start from. Refuses those that we would not apply."""
    file = folder / "generation_config.json"
    try:
        if file.exists():
            config = GenerationConfig.from_pretrained(folder)
        else:
            # From the file, because loading a model's config drops its generation options.
            file = folder / "config.json"
            config = GenerationConfig.from_model_config(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read the generation options in {file}: {error}") from error
    options = {name: value for name, value in config.to_dict().items() if value is not None}
    unsupported = [
        name for name, idle in UNSUPPORTED_OPTIONS.items() if options.get(name, idle) != idle
    ]
    if unsupported:
        raise StartupError(
            f"{file} sets {', '.join(unsupported)}, which is not supported. "
            "To serve the model without that, remove it from the file"
        )
    return options


def sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    return {name: generation[name] for name in SAMPLING_DEFAULTS if name in generation}


def end_token_ids(generation: dict[str, Any], processor: Any) -> set[int]:
    """The tokens that end an answer: the generation config's, the tokenizer's and the template's.

    A fine-tune often keeps its base model's generation config, which lacks the token that the
    fine-tune learnt to end a turn with.
    """
    listed = generation.get("eos_token_id", [])
    token_ids = [listed] if isinstance(listed, int) else listed
    more = [processor.tokenizer.eos_token_id, _end_of_turn(processor)]
    return {token_id for token_id in [*token_ids, *more] if token_id is not None}


def _end_of_turn(processor: Any) -> int | None:
    """The control token that the chat template writes straight after an answer, if any."""
    tokenizer = processor.tokenizer
    ending = _text_after_answer(processor).lstrip()
    for token_id in tokenizer.encode(ending, add_special_tokens=False)[:1]:
        token = tokenizer.added_tokens_decoder.get(token_id)
        if token and token.special:
            return int(token_id)
    return None


def _text_after_answer(processor: Any) -> str:
    template = default_chat_template(processor)
    # Some templates read a message as a string, and some as a list of parts.
    for question, answer in [("Hi", PROBE), (_as_parts("Hi"), _as_parts(PROBE))]:
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        with suppress(Exception):  # there may be no template, and one can raise whatever Python can
            text = processor.tokenizer.apply_chat_template(
                turns, chat_template=template, tokenize=False
            )
            if PROBE in text:
                return str(text.rpartition(PROBE)[2])
    return ""


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
