"""Compiles an `OutputFormat` message."""

import json
from typing import Any

from llguidance import LLMatcher

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.protocol.grammar import Grammar
from triptych.protocol.json_text import load_json
from triptych.protocol.served_model import ServedModel
from triptych.settings import Limits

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
    sampling: pb.Sampling, model: ServedModel, generated: list[int]
) -> Grammar | None:
    """Compile the request's format, if it has one, and advance it past the `generated` tokens.

    This takes up to a second on a large schema, so call it off the event loop.
    """
    if not sampling.HasField("format"):
        return None
    if not model.eos_token_ids:
        raise InvalidRequest("a format needs an end-of-text token, and this model names none")
    grammar = Grammar(model.vocabulary, _source(sampling.format))
    grammar.consume(generated)
    grammar.allowed()  # any fault in the format, or in the answer so far, shows here
    return grammar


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
