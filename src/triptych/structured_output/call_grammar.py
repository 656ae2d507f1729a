"""Writes a tool's call as a grammar, in the syntax that the model was trained on.

Where a syntax cannot say what a schema demands, the model writes JSON, which every reader takes.
"""

import json
import re
from typing import Any

from triptych import v1 as pb
from triptych.structured_output.alternatives import alternatives, members, text_expression
from triptych.structured_output.format_writer import (
    ANY_TEXT,
    FormatWriter,
    literal,
    marker,
    one_of,
)
from triptych.structured_output.schema import Schema

BARE_KEY = r'[^\s"{}\[\],:]+'
XML_KEY = r"[^<>\n]{1,200}"
VALUE_END = literal("\n</parameter>\n")
CLOSING_TAG = literal("</parameter>\n")


def call_expression(tool: pb.Tool, structure: pb.AnswerStructure, writer: FormatWriter) -> str:
    """What lies between a call's delimiters."""
    schema = writer.sampling_schema(tool.parameters if tool.strict else '{"type": "object"}')
    inner, syntax = marker(structure.inner_marker), structure.call_syntax
    if syntax == pb.CALL_SYNTAX_NAME_FIRST:
        return f"{literal(tool.name)} {inner} {writer.json(schema)}"
    if syntax == pb.CALL_SYNTAX_BARE_KEYS:
        return f"{literal('call:' + tool.name)} {BareKeysWriter(schema, inner, writer).write()}"
    if syntax == pb.CALL_SYNTAX_XML and (parameters := _xml_parameters(schema, writer)) is not None:
        opening, closing = literal(f"\n<function={tool.name}>\n"), literal("</function>\n")
        return f"{opening} {parameters} {closing}"
    opening, closing = literal(f'\n{{"name": {literal(tool.name)}, "arguments": '), literal("}\n")
    return f"{opening} {writer.json(schema)} {closing}"


def _xml_parameters(root: dict[str, Any], writer: FormatWriter) -> str | None:
    options = alternatives(root, root)
    if len(options) != 1 or not (found := members(options[0])):
        return None
    named, others = found
    written = []
    for key, schema in named.items():
        if not (re.fullmatch(XML_KEY, key) and (value := _xml_value(schema, root, writer))):
            return None
        opening = literal(f"<parameter={key}>\n")
        is_required = key in options[0].get("required", ())
        written.append(f"({opening} {value}){'' if is_required else '?'}")
    if others is not False:
        if not (value := _xml_value(others, root, writer)):
            return None
        written.append(f"(/<parameter={XML_KEY}>\\n/ {value})*")
    return " ".join(written)


def _xml_value(schema: Schema, root: dict[str, Any], writer: FormatWriter) -> str | None:
    """A value and its closing tag. A string has no quotation marks, and all else is JSON."""
    texts: list[str] = []
    as_json = []
    for option in alternatives(schema, root):
        if (text := text_expression(option)) == ANY_TEXT:  # which spells any other value too
            return writer.shortest(f"{ANY_TEXT} {CLOSING_TAG}")
        if "const" in option and len(option) == 1:
            texts += map(literal, _spellings(option["const"]))
        elif text:
            texts.append(text)
        elif option.get("type") in ("number", "integer", "array", "object"):
            as_json.append(option)
        else:
            return None
    if as_json and any(each.startswith("(") for each in texts):
        return None  # the lexer, which never goes back, could not tell where the JSON ends
    written = [f"{writer.json_part(each, root)} {VALUE_END}" for each in as_json]
    written += [writer.shortest(f"{one_of(texts)} {VALUE_END}")] if texts else []
    return one_of(written) if written else None


def _spellings(value: Any) -> list[str]:
    """Some templates print an earlier call's True, False and None as Python does."""
    if isinstance(value, str):
        return [value]
    as_json = json.dumps(value, ensure_ascii=False, default=float)
    return [as_json, str(value)] if isinstance(value, bool | None) else [as_json]


class BareKeysWriter:
    """One pass over a schema, for JSON that has bare keys and a control token for its quotes."""

    def __init__(self, root: dict[str, Any], quote: str, writer: FormatWriter) -> None:
        self._root = root
        self._quote = quote
        self._writer = writer
        self._names: dict[int, str] = {}  # of each schema's rule, by `id`, as schemas may recur
        self._unwritten: list[Schema] = []

    def write(self) -> str:
        start = self._value(self._root)
        while self._unwritten:
            schema = self._unwritten.pop()
            options = alternatives(schema, self._root) or [{"allOf": [schema]}]
            self._writer.rule(one_of(list(map(self._option, options))), self._names[id(schema)])
        return start

    def _value(self, schema: Schema) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._writer.new_name()
            self._unwritten.append(schema)
        return self._names[id(schema)]

    def _option(self, schema: dict[str, Any]) -> str:
        if schema.keys() == {"const"}:
            return self._constant(schema["const"])
        if text := text_expression(schema):
            return f"{self._quote} {self._writer.lexeme(text)} {self._quote}"
        if found := members(schema):
            return self._object(*found, required=schema.get("required", []))
        is_plain = schema.keys() <= {"type", "items", "minItems", "maxItems"}
        if schema.get("type") == "array" and is_plain and schema.get("maxItems") != 0:
            item, least = self._value(schema.get("items", True)), schema.get("minItems", 0)
            more = f"{max(least - 1, 0)},{schema['maxItems'] - 1 if 'maxItems' in schema else ''}"
            rest = "" if more == "0,0" else f'("," {item}){{{more}}}'
            return f'"[" ({item} {rest}){"" if least else "?"} "]"'
        return self._writer.json_part(schema, self._root)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {literal(value) if value else ''} {self._quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        return literal(json.dumps(value, ensure_ascii=False, default=float))

    def _object(self, named: dict[str, Schema], others: Schema, required: list[str]) -> str:
        """The keys are sorted, as the model has seen them. The rules are built from the last."""
        first = later = ""  # the remaining members, with none before them and with some
        if others is not False:
            other = f"/{BARE_KEY}:/ {self._value(others)}"
            later = f'("," {other})*'
            first = f"({other} {later})?"
        for key in sorted(named, key=str.lower, reverse=True):
            is_bare = re.fullmatch(BARE_KEY, key)
            name = literal(f"{key}:") if is_bare else f'{self._constant(key)} ":"'
            member = f"{name} {self._value(named[key])}"
            if key in required:
                first, later = f"{member} {later}", f'"," {member} {later}'
            else:
                first = f"{member} {later} | {first}" if first else f"({member} {later})?"
                later = f'("," {member})? {later}'
            first, later = self._writer.rule(first), self._writer.rule(later)
        return f'"{{" {first} "}}"'
