"""Writes the schema that llguidance enforces while an answer is sampled.

What it has no keyword for is said in other keywords where that is possible. The rest is left out,
and `validation` checks it when the answer is whole.
"""

import json
from itertools import permutations
from typing import Any

from triptych.errors import InvalidRequest
from triptych.structured_output.numbers import BOUNDS, check_exact, enforceable_bounds
from triptych.structured_output.schema import COUNTS, Schema, definition, with_subschemas
from triptych.structured_output.string_formats import longest, sampling_pattern

MOST_SET_MEMBERS = 5  # whose 326 arrangements can be listed
DECIMAL_TYPES = "number", {"type": "string"}
DECIMAL_BOUNDS = {"minimum": -(10**18), "maximum": 10**18}  # pydantic reads 1e999 as infinity
LEFT_OUT = ("$defs", "discriminator", "format", "propertyNames", "uniqueItems", "x-guidance")


class SamplingSchemaWriter:
    """One pass over a schema's plain form, which writes it in the keywords of llguidance.

    It counts what it writes, because a few bytes of `$ref` or `format` can stand for thousands.
    """

    def __init__(self, root: dict[str, Any], most_characters: int) -> None:
        self._root = root
        self._most_characters = most_characters
        self.characters = 0
        self._tagged_options: list[tuple[str, Schema]] = []

    def write_document(self) -> dict[str, Any]:
        root = self._write_object(self._root)
        definitions = {name: self._write(each) for name, each in self._root["$defs"].items()}
        document = root | {"$defs": definitions}
        self._require_tags(document)
        return document

    def _write(self, schema: Schema) -> Schema:
        return schema if isinstance(schema, bool) else self._write_object(schema)

    def _write_object(self, schema: dict[str, Any]) -> dict[str, Any]:
        for keyword in ("const", "enum", "multipleOf"):
            check_exact(schema.get(keyword), keyword)
        own = {key: value for key, value in schema.items() if key not in (*LEFT_OUT, *BOUNDS)}
        own |= enforceable_bounds(schema)
        own |= {key: _count(schema, key) for key in COUNTS if key in schema}
        if "format" in schema and _may_be_any_string(schema):
            own = _with_format(own, schema)
        if "anyOf" in own:
            own["anyOf"] = _without_decimal_string(own["anyOf"])
        own = self._with_named_keys(own, schema.get("propertyNames", True))
        own = _without_unenforceable_counts(own)
        if schema.get("uniqueItems"):
            own = self._with_arrangements(own)

        self._count_characters(with_subschemas(own, lambda _: True))
        written = with_subschemas(own, self._write)
        if tag := schema.get("discriminator"):
            self._tagged_options += [(tag, option) for option in _options(written)]
        return written

    def _with_named_keys(self, schema: dict[str, Any], names: Schema) -> dict[str, Any]:
        """For a `dict` whose keys have a type, allow only keys of that type."""
        if "properties" in schema or "required" in schema:
            return schema
        if "patternProperties" in schema:  # pydantic accepts no other key, but does not say so
            return {"additionalProperties": False} | schema
        pattern = _pattern_of_names(self._followed(names))
        if pattern is None:
            return schema
        values = schema.get("additionalProperties", True)
        return schema | {"patternProperties": {pattern: values}, "additionalProperties": False}

    def _with_arrangements(self, schema: dict[str, Any]) -> dict[str, Any]:
        """For a set of a few possible members, list every array that repeats none of them."""
        items = self._followed(schema.get("items", True))
        is_plain_array = schema.keys() <= {"type", "items", "minItems", "maxItems"}
        if not (is_plain_array and schema.get("type") == "array" and "enum" in items):
            return schema
        if len(items["enum"]) > MOST_SET_MEMBERS or not items.keys() <= {"type", "enum"}:
            return schema
        members = items["enum"]
        most = min(schema.get("maxItems", len(members)), len(members))
        lengths = range(schema.get("minItems", 0), most + 1)
        arrays = [list(each) for length in lengths for each in permutations(members, length)]
        check_exact(members, "enum")
        self._count_characters(members, times=len(arrays))
        return {"enum": arrays}

    def _require_tags(self, document: dict[str, Any]) -> None:
        """Make each option of a tagged union write its tag, even if the tag has a default.

        The option itself is changed, since llguidance takes no keyword beside a recursive `$ref`.
        """
        done = set()
        while self._tagged_options:
            tag, option = self._tagged_options.pop()
            if isinstance(option, bool) or (tag, id(option)) in done:
                continue
            done.add((tag, id(option)))
            self._count_characters(tag)
            if tag in option.get("properties", {}) and tag not in option.get("required", []):
                option["required"] = [*option.get("required", []), tag]
            inner = _options(option) + option.get("allOf", [])
            inner += [definition(document, option["$ref"])] if "$ref" in option else []
            self._tagged_options += [(tag, each) for each in inner]

    def _followed(self, schema: Schema) -> dict[str, Any]:
        """What a bare `$ref` names, or else the schema's own keywords."""
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            schema = definition(self._root, schema["$ref"])
        return schema if isinstance(schema, dict) else {}

    def _count_characters(self, value: Any, times: int = 1) -> None:
        self.characters += times * len(json.dumps(value, ensure_ascii=False, default=str))
        if self.characters > self._most_characters:
            raise InvalidRequest(
                f"the JSON schema grows past {self._most_characters} characters when its "
                "references and formats are written out"
            )


def _options(schema: dict[str, Any]) -> list[Schema]:
    return [*schema.get("oneOf", []), *schema.get("anyOf", [])]


def _without_decimal_string(options: list[Schema]) -> list[Schema]:
    """pydantic writes a `Decimal` as a number or any string, and then rejects most strings."""
    match options:
        case [dict(number), string, *rest] if (number.get("type"), string) == DECIMAL_TYPES:
            return [DECIMAL_BOUNDS | number, *rest] if rest in ([], [{"type": "null"}]) else options
    return options


def _count(schema: dict[str, Any], keyword: str) -> int:
    count = schema[keyword]
    if not 0 <= count < 2**64 or count != int(count):
        raise InvalidRequest(f"the JSON schema's `{keyword}` cannot be {str(count)[:50]}")
    return int(count)


def _may_be_any_string(schema: dict[str, Any]) -> bool:
    """If not, its `format` says nothing, as OpenAPI's `int32` does not."""
    is_listed = "const" in schema or "enum" in schema
    return not is_listed and "string" in schema.get("type", "string")


def _with_format(own: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Add to `own` the keywords that say what the schema's `format` does."""
    if length := longest(schema["format"]):
        own = own | {"maxLength": min(length, own.get("maxLength", length))}
    pattern = sampling_pattern(schema)
    if pattern is None:
        return own
    if "pattern" in own:
        return own | {"allOf": [*own.get("allOf", []), {"pattern": pattern}]}
    return own | {"pattern": pattern}


def _without_unenforceable_counts(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance counts an object's properties only if none of the listed ones is optional."""
    required = {str(name) for name in schema.get("required", [])}
    if schema.get("properties", {}).keys() <= required:
        return schema
    return {key: schema[key] for key in schema if key not in ("minProperties", "maxProperties")}


def _pattern_of_names(names: dict[str, Any]) -> str | None:
    """A pattern for the keys that a `propertyNames` schema allows, by its narrowest keyword."""
    if "const" in names or "enum" in names:
        listed = [names["const"]] if "const" in names else names["enum"]
        return f"^(?:{'|'.join(_escaped(str(name)) for name in listed)})$"
    if "format" in names and (pattern := sampling_pattern(names)):
        return pattern
    if "pattern" in names:
        return str(names["pattern"])
    if "minLength" in names or "maxLength" in names:
        return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in text)
