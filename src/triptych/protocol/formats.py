"""Checks an `OutputFormat` message, and writes it as a grammar for llguidance."""

import hashlib
import json
import secrets
import threading
from collections.abc import Hashable

from cachetools import LRUCache, cached
from llguidance import regex_to_lark

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.protocol.grammar import GrammarSpec, json_source, lark_source
from triptych.protocol.json_text import load_json
from triptych.protocol.schemas.reading import read_schema
from triptych.protocol.schemas.sampling_schema import SamplingSchemaWriter
from triptych.protocol.schemas.trial_compile import MEMORY_MIB, compiles_within
from triptych.protocol.served_model import ServedModel
from triptych.settings import MIB, Limits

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
    if output.json_object:
        return json_source({"type": "object", "x-guidance": JSON_LAYOUT})
    if texts := output.choices.texts:
        # One lexeme: as rules, a few thousand choices would pass the parser's limits.
        options = " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
        return lark_source(f"start: CHOICE\nCHOICE: {options}")
    if output.HasField("regex"):
        source = lark_source(f"start: /{regex_to_lark(output.regex, '')}/")
    elif output.json_schema:
        source = _schema_source(output.json_schema, limits)
    else:
        raise InvalidRequest("the format needs json_object, a JSON schema, a regex or some choices")
    if not compiles_within(source, limits.max_format_seconds):
        raise InvalidRequest(
            f"the format is too complex to compile in {limits.max_format_seconds:g} s "
            f"(--max-format-seconds) and {MEMORY_MIB} MiB, or its references nest too deeply"
        )
    return source


def _schema_source(text: str, limits: Limits) -> str:
    load_json(text, "the JSON schema", limits)
    plain = read_schema(text)
    schema = SamplingSchemaWriter(plain, len(text) + MOST_GROWTH).write_document()
    options = JSON_LAYOUT | plain["x-guidance"] | FIXED_OPTIONS
    return json_source(schema | {"x-guidance": options})
