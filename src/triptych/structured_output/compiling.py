"""Checks an `OutputFormat` message, and writes it as a grammar for llguidance."""

import hashlib
import json
import secrets
import threading
from collections.abc import Hashable
from typing import Any

from cachetools import LRUCache, cached
from llguidance import regex_to_lark

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.json_text import load_json
from triptych.settings import MIB, Limits
from triptych.structured_output.answer_structure import structure_rules
from triptych.structured_output.grammar import GrammarSpec, ServedModel, lark_source
from triptych.structured_output.sampling_schema import SamplingSchemaWriter
from triptych.structured_output.schema import read_schema
from triptych.structured_output.trial_compile import MEMORY_MIB, compiles_within

# Given free whitespace, a model may write nothing else.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# These hold whatever the schema's own options say. That just one option of a `oneOf` fits is
# checked when the answer is whole.
FIXED_OPTIONS = {"lenient": False, "coerce_one_of": True}
MOST_GROWTH = 4 * MIB  # of a schema, when it is written out for llguidance
CACHED_CHARACTERS = 16 * MIB


def check_format(sampling: pb.Sampling, limits: Limits) -> None:
    if (size := sampling.format.ByteSize()) > limits.max_format_bytes:
        raise InvalidRequest(
            f"the format's {size} bytes are over the limit of {limits.max_format_bytes} "
            "(--max-format-bytes)"
        )
    if sampling.HasField("format") and sampling.ignore_eos:
        raise InvalidRequest("ignore_eos cannot go with a format, which ends the answer")


def grammar_spec(
    sampling: pb.Sampling, model: ServedModel, limits: Limits, request_id: str = ""
) -> GrammarSpec | None:
    """The request's format, if it has one. Calls with one `request_id` will share its budget.

    This takes up to seconds on a new schema, so call it off the event loop.
    """
    if not sampling.HasField("format"):
        return None
    if not model.eos_token_ids:
        raise InvalidRequest("a format needs an end-of-text token, and this model names none")
    source = _source(sampling.format, limits)
    return GrammarSpec(source, limits.max_format_states, request_id or secrets.token_hex())


def _cache_key(output: pb.OutputFormat, limits: Limits) -> Hashable:
    digest = hashlib.sha256(output.SerializeToString()).digest()
    return digest, limits.max_json_depth, limits.max_json_items, limits.max_format_seconds


@cached(LRUCache(CACHED_CHARACTERS, getsizeof=len), _cache_key, condition=threading.Condition())
def _source(output: pb.OutputFormat, limits: Limits) -> str:
    writer = FormatWriter(limits)
    if output.HasField("structure"):
        rules = structure_rules(output.structure, writer.expression)
    else:
        rules = [f"start: {writer.expression(output)}"]
    source = lark_source("\n".join([*rules, *writer.lexemes]), writer.schemas)
    if writer.may_be_costly and not compiles_within(source, limits.max_format_seconds):
        raise InvalidRequest(
            f"the format is too complex to compile in {limits.max_format_seconds:g} s "
            f"(--max-format-seconds) and {MEMORY_MIB} MiB, or its references nest too deeply"
        )
    return source


class FormatWriter:
    """A writer of formats as expressions of one grammar, which gathers what they refer to."""

    def __init__(self, limits: Limits) -> None:
        self.lexemes: list[str] = []
        self.schemas: dict[str, dict[str, Any]] = {}
        self.may_be_costly = False
        self._limits = limits
        self._growth_left = MOST_GROWTH

    def expression(self, output: pb.OutputFormat) -> str:
        if output.json_object:
            return self._refer_to({"type": "object", "x-guidance": JSON_LAYOUT})
        if texts := output.choices.texts:
            # One lexeme: as rules, a few thousand choices would pass the parser's limits.
            options = " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
            self.lexemes.append(f"CHOICE: {options}")
            return "CHOICE"
        self.may_be_costly = True
        if output.HasField("regex"):
            return f"/{regex_to_lark(output.regex, '')}/"
        if output.json_schema:
            return self._refer_to(self._sampling_schema(output.json_schema))
        raise InvalidRequest("the format needs json_object, a JSON schema, a regex or some choices")

    def _sampling_schema(self, text: str) -> dict[str, Any]:
        load_json(text, "the JSON schema", self._limits)
        plain = read_schema(text)
        writer = SamplingSchemaWriter(plain, len(text) + self._growth_left)
        schema = writer.write_document()
        self._growth_left -= max(0, writer.characters - len(text))
        return schema | {"x-guidance": JSON_LAYOUT | plain["x-guidance"] | FIXED_OPTIONS}

    def _refer_to(self, schema: dict[str, Any]) -> str:
        name = f"schema_{len(self.schemas)}_"  # no name is then the beginning of another
        self.schemas[name] = schema
        return f"@{name}"
