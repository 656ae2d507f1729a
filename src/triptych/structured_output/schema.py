"""Reads a JSON schema of any draft into one plain form, or refuses it by the keyword at fault.

The plain form has only the keywords of draft 2020-12 that constrain an answer. Its numbers are
exact, and each `$ref` names an entry of the root's `$defs`, so nothing later resolves a URL.
"""

import json
from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT201909, specification_with

from triptych.errors import InvalidRequest
from triptych.structured_output.numbers import BOUNDS, EXACT

if TYPE_CHECKING:
    from referencing._core import Resolver

Schema = dict[str, Any] | bool

DEFINITIONS = "#/$defs/"
HOLDS_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
HOLDS_LISTED_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems")
HOLDS_NAMED_SCHEMAS = ("properties", "patternProperties")
COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
# The keywords that are honoured, each with the types that its value may have.
KEYWORDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(HOLDS_ONE_SCHEMA, (dict, bool)),
    **dict.fromkeys([*HOLDS_LISTED_SCHEMAS, "enum", "required"], (list,)),
    **dict.fromkeys(HOLDS_NAMED_SCHEMAS, (dict,)),
    **dict.fromkeys([*BOUNDS, *COUNTS, "multipleOf"], (int, Decimal)),
    **dict.fromkeys(["$ref", "format", "pattern"], (str,)),
    "const": (dict, list, str, int, Decimal, bool, type(None)),
    "type": (str, list),
    "uniqueItems": (bool,),
}
# Sampling cannot steer towards these, so most answers would fail at their end. Any keyword that is
# neither here nor above is an annotation.
REFUSED = (
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "not",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
)
# How the pattern begins that pydantic 2.12 writes for a `Decimal` given as a string.
DECIMAL_LOOKAHEAD = "^(?!^[-+.]*$)"


def read_schema(text: str) -> dict[str, Any]:
    """The plain form of a schema whose text `load_json` has accepted."""
    document = json.loads(text, parse_float=EXACT.create_decimal, parse_constant=Decimal)
    if not isinstance(document, dict):
        raise InvalidRequest("the JSON schema must be an object")
    try:
        return SchemaReader().read_document(document)
    except (AttributeError, TypeError, ValueError) as error:  # how `referencing` meets a bad `$id`
        raise InvalidRequest(f"the JSON schema is not valid: {str(error)[:200]}") from None


def with_subschemas(schema: dict[str, Any], change: Callable[[Any], Schema]) -> dict[str, Any]:
    """A copy of the schema, with `change` applied to each schema directly inside it."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in HOLDS_ONE_SCHEMA:
            changed[keyword] = change(value)
        elif keyword in HOLDS_LISTED_SCHEMAS:
            changed[keyword] = [change(each) for each in value]
        elif keyword in HOLDS_NAMED_SCHEMAS:
            changed[keyword] = {name: change(each) for name, each in value.items()}
    return changed


def definition(root: dict[str, Any], reference: str) -> Schema:
    """The schema that a `$ref` of the plain form names."""
    target: Schema = root["$defs"][reference.removeprefix(DEFINITIONS)]
    return target


class SchemaReader:
    """One pass over a schema's document, which gathers the targets of its references."""

    def __init__(self) -> None:
        self._read_already: dict[int, Schema] = {}  # by `id`, as references may overlap
        self._names: dict[int, str] = {}  # of the targets, by `id`
        self._unread: list[tuple[str, Any, Resolver[Any]]] = []

    def read_document(self, document: dict[str, Any]) -> dict[str, Any]:
        self._draft = specification_with(document.get("$schema", ""), default=DRAFT201909)
        # A registry that is given no way to retrieve a URL knows only this document.
        resolver = Registry().resolver_with_root(self._draft.create_resource(document))
        root = self._read_object(document, resolver)
        definitions = {}
        while self._unread:
            name, target, resolver = self._unread.pop()
            definitions[name] = self._read(target, resolver, is_entered=True)
        return root | {"$defs": definitions, "x-guidance": dict(document.get("x-guidance", {}))}

    def _read(self, given: Any, resolver: "Resolver[Any]", is_entered: bool = False) -> Schema:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise InvalidRequest(f"the JSON schema has {str(given)[:50]} where a schema belongs")
        if id(given) not in self._read_already:
            if not is_entered:  # its `$id`, if it has one, is the base of the references inside
                resolver = resolver.in_subresource(self._draft.create_resource(given))
            self._read_already[id(given)] = self._read_object(given, resolver)
        return self._read_already[id(given)]

    def _read_object(self, given: dict[str, Any], resolver: "Resolver[Any]") -> dict[str, Any]:
        schema = _honoured_keywords(_in_latest_draft(given))
        schema = with_subschemas(schema, lambda inner: self._read(inner, resolver))
        if "$ref" in schema:
            schema["$ref"] = DEFINITIONS + self._name_target(schema["$ref"], resolver)
        if "propertyNames" in given:
            schema["propertyNames"] = self._read_names(given["propertyNames"], resolver)
        if "anyOf" in schema:
            schema["anyOf"] = _without_decimal_strings(schema["anyOf"])
        match given.get("discriminator"):
            case {"propertyName": str(tag)}:
                schema["discriminator"] = tag
        return schema

    def _name_target(self, reference: str, resolver: "Resolver[Any]") -> str:
        target, inner_resolver = _look_up(reference, resolver)
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._names))
            self._unread.append((self._names[id(target)], target, inner_resolver))
        return self._names[id(target)]

    def _read_names(self, given: Any, resolver: "Resolver[Any]") -> Schema:
        """The keys of a `dict[IntEnum, ...]` are strings, though pydantic lists them as numbers."""
        target = given
        if isinstance(given, dict) and given.keys() == {"$ref"}:
            target, _ = _look_up(given["$ref"], resolver)
        match target:
            case {"type": "integer", "enum": [*numbers]}:
                return {"enum": [str(number) for number in numbers]}
        return self._read(given, resolver)


def _look_up(reference: str, resolver: "Resolver[Any]") -> tuple[Any, "Resolver[Any]"]:
    try:
        resolved = resolver.lookup(reference)
    except Unresolvable:
        raise InvalidRequest(
            f"the format's `$ref` {reference[:200]!r} names nothing inside the JSON schema, and "
            "nothing is fetched"
        ) from None
    return resolved.contents, resolved.resolver


def _in_latest_draft(given: dict[str, Any]) -> dict[str, Any]:
    """Respell the tuples of draft 7 and the exclusive bounds of draft 4."""
    schema = dict(given)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    for inclusive, exclusive in [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")]:
        if isinstance(schema.get(exclusive), bool):
            is_exclusive = schema.pop(exclusive)
            if is_exclusive and inclusive in schema:
                schema[exclusive] = schema.pop(inclusive)
    return schema


def _honoured_keywords(given: dict[str, Any]) -> dict[str, Any]:
    for keyword, value in given.items():
        if keyword in REFUSED:
            raise InvalidRequest(f"the JSON schema's keyword `{keyword}` is not supported")
        is_nan = isinstance(value, Decimal) and value.is_nan()
        if keyword in KEYWORDS and (type(value) not in KEYWORDS[keyword] or is_nan):
            raise InvalidRequest(f"the JSON schema's `{keyword}` cannot be {str(value)[:50]}")
    return {keyword: value for keyword, value in given.items() if keyword in KEYWORDS}


def _without_decimal_strings(options: list[Schema]) -> list[Schema]:
    """llguidance has no lookahead, so a `Decimal` with such a pattern is written as a number."""
    kept = [
        option
        for option in options
        if isinstance(option, bool) or not option.get("pattern", "").startswith(DECIMAL_LOOKAHEAD)
    ]
    has_number = any(isinstance(each, dict) and each.get("type") == "number" for each in kept)
    return kept if has_number else options
