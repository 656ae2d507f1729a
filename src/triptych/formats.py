"""Compiles an `OutputFormat` message."""

import json
from functools import cache
from typing import Any

import llguidance.hf
from llguidance import LLMatcher, LLTokenizer

from triptych import v1 as pb
from triptych.engine.grammar import Grammar
from triptych.errors import InvalidRequest
from triptych.json_text import load_json
from triptych.models.checkpoint import Checkpoint
from triptych.serving.settings import Limits

# Given free whitespace, a model may write nothing else.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A keyword that cannot be enforced is an error, whatever the schema's own options say.
STRICT: Any = {"lenient": False, "coerce_one_of": False}


def check_format(sampling: pb.Sampling, limits: Limits) -> None:
    if (size := sampling.format.ByteSize()) > limits.max_format_bytes:
        raise InvalidRequest(
            f"the format's {size} bytes are over the limit of {limits.max_format_bytes} "
            "(--max-format-bytes)"
        )
    if sampling.format.HasField("json_schema"):
        load_json(sampling.format.json_schema, "the JSON schema", limits)
    if sampling.HasField("format") and sampling.ignore_eos:
        raise InvalidRequest("ignore_eos cannot go with a format, which ends the answer")


def compile_format(
    sampling: pb.Sampling, checkpoint: Checkpoint, generated: list[int]
) -> Grammar | None:
    """Blocks, for up to a second on a large schema."""
    if not sampling.HasField("format"):
        return None
    if not checkpoint.eos_token_ids:
        raise InvalidRequest("a format needs an end-of-text token, and this model names none")
    grammar = Grammar(vocabulary_of(checkpoint), _source(sampling.format))
    grammar.consume(generated)
    grammar.allowed()  # any fault in the format, or in the answer so far, shows here
    return grammar


@cache
def vocabulary_of(checkpoint: Checkpoint) -> LLTokenizer:
    tokenizer = checkpoint.family.processor.tokenizer
    size = max(checkpoint.vocabulary_size, len(tokenizer))
    return llguidance.hf.from_tokenizer(tokenizer, size, sorted(checkpoint.eos_token_ids) or None)


def _source(output: pb.OutputFormat) -> str:
    if output.HasField("regex"):
        return LLMatcher.grammar_from_regex(output.regex)
    if texts := output.choices.texts:
        # One lexeme: as rules, a few thousand choices would pass the parser's limits.
        options = " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
    if not (output.json_object or output.json_schema):
        raise InvalidRequest("the format needs json_object, a JSON schema, a regex or some choices")
    try:
        schema = output.json_schema or '{"type": "object"}'
        return LLMatcher.grammar_from_json_schema(schema, JSON_LAYOUT, STRICT)
    except ValueError as error:
        raise InvalidRequest(f"the JSON schema is not valid: {error}") from None
