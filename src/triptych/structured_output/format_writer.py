"""Writes formats as expressions of llguidance's Lark."""

import json
from typing import Any

from llguidance import regex_to_lark

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.json_text import load_json
from triptych.settings import MIB, Limits
from triptych.structured_output.sampling_schema import SamplingSchemaWriter
from triptych.structured_output.schema import DEFINITIONS, read_schema

# Given free whitespace, a model may write nothing else.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# These hold whatever the schema's own options say. That just one option of a `oneOf` fits is
# checked when the answer is whole.
FIXED_OPTIONS = {"lenient": False, "coerce_one_of": True}
MOST_GROWTH = 4 * MIB  # of a schema, when it is written out for llguidance
ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def marker(given: pb.Marker) -> str:
    if given.HasField("token_id"):
        return f"<[{given.token_id}]>"
    return literal(given.text) if given.text else ""


def one_of(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"


class FormatWriter:
    """A writer of formats as expressions of one grammar, which gathers what they refer to."""

    def __init__(self, limits: Limits) -> None:
        self.rules: list[str] = []
        self.schemas: dict[str, dict[str, Any]] = {}
        self.may_be_costly = False
        self._limits = limits
        self._growth_left = MOST_GROWTH
        self._names = 0

    def expression(self, output: pb.OutputFormat) -> str:
        if output.json_object:
            return self.json({"type": "object", "x-guidance": JSON_LAYOUT})
        if texts := output.choices.texts:
            # One lexeme: as rules, a few thousand choices would pass the parser's limits.
            return self.lexeme(" | ".join(map(literal, texts)))
        if output.HasField("regex"):
            self.may_be_costly = True
            return f"/{regex_to_lark(output.regex, '')}/"
        if output.json_schema:
            return self.json(self.sampling_schema(output.json_schema))
        raise InvalidRequest("the format needs json_object, a JSON schema, a regex or some choices")

    def new_name(self) -> str:
        self._names += 1
        return f"rule_{self._names}"

    def rule(self, body: str, name: str = "") -> str:
        name = name or self.new_name()
        self.rules.append(f"{name}: {self._counted(body)}")
        return name

    def lexeme(self, body: str) -> str:
        return self.rule(body, self.new_name().upper())

    def shortest(self, body: str) -> str:
        """A lexeme that ends as soon as it can."""
        name = self.new_name()
        self.rule(self.lexeme(body), f"{name}[lazy]")
        return name

    def sampling_schema(self, text: str) -> dict[str, Any]:
        self.may_be_costly = True
        load_json(text, "the JSON schema", self._limits)
        plain = read_schema(text)
        writer = SamplingSchemaWriter(plain, len(text) + self._growth_left)
        schema = writer.write_document()
        self._growth_left -= max(0, writer.characters - len(text))
        return schema | {"x-guidance": JSON_LAYOUT | plain["x-guidance"] | FIXED_OPTIONS}

    def json(self, schema: dict[str, Any]) -> str:
        name = f"schema_{len(self.schemas)}_"  # no name is then the beginning of another
        self.schemas[name] = schema
        return f"@{name}"

    def json_part(self, part: dict[str, Any], root: dict[str, Any]) -> str:
        """JSON under a schema that lies inside `root`."""
        schema = part | {"x-guidance": root["x-guidance"]}
        if DEFINITIONS in repr(part):
            schema["$defs"] = root["$defs"]
        self._counted(repr(schema))
        return self.json(schema)

    def _counted(self, text: str) -> str:
        self._growth_left -= len(text)
        if self._growth_left < -self._limits.max_format_bytes:
            raise InvalidRequest(f"the format grows by over {MOST_GROWTH} characters as a grammar")
        return text
