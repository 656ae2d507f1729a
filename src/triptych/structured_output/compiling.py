"""Checks an `OutputFormat` message, and writes it as a grammar for llguidance."""

import hashlib
import secrets
import threading
from collections.abc import Hashable

from cachetools import LRUCache, cached

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.settings import MIB, Limits
from triptych.structured_output.answer_structure import structure_expression
from triptych.structured_output.format_writer import FormatWriter
from triptych.structured_output.grammar import GrammarSpec, ServedModel, lark_source
from triptych.structured_output.trial_compile import MEMORY_MIB, compiles_within
from triptych.telemetry.requests import current_request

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
    source = _source(sampling.format, limits, current_request().caller_name or "")
    return GrammarSpec(source, limits.max_format_states, request_id or secrets.token_hex())


def _cache_key(output: pb.OutputFormat, limits: Limits, caller: str) -> Hashable:
    """By caller, since a quick reply would tell one that another has used the same schema."""
    digest = hashlib.sha256(output.SerializeToString()).digest()
    return caller, digest, limits.max_json_depth, limits.max_json_items, limits.max_format_seconds


@cached(LRUCache(CACHED_CHARACTERS, getsizeof=len), _cache_key, condition=threading.Condition())
def _source(output: pb.OutputFormat, limits: Limits, caller: str) -> str:
    writer = FormatWriter(limits)
    if output.HasField("structure"):
        start = structure_expression(output.structure, writer)
    else:
        start = writer.expression(output)
    source = lark_source("\n".join([f"start: {start}", *writer.rules]), writer.schemas)
    if writer.may_be_costly and not compiles_within(source, limits.max_format_seconds):
        raise InvalidRequest(
            f"the format is too complex to compile in {limits.max_format_seconds:g} s "
            f"(--max-format-seconds) and {MEMORY_MIB} MiB, or its references nest too deeply"
        )
    return source
