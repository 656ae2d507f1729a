"""Takes a sampling schema apart, for a syntax in which llguidance cannot write values itself."""

from typing import Any

from llguidance import regex_to_lark

from triptych.structured_output.format_writer import ANY_TEXT
from triptych.structured_output.schema import Schema, definition

TYPES = ["string", "number", "boolean", "null", "array", "object"]
CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
TYPE_NAMES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
COMBINERS = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
OF_THE_ROOT = {"$defs", "x-guidance"}


def alternatives(schema: Schema, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Schemas that together allow what this one does.

    Each is a lone `const`, or has one `type`, or else keeps a combination that cannot be undone.
    """
    found: list[dict[str, Any]] = []
    waiting, seen = [schema], set()
    while waiting:
        given = waiting.pop()
        if given is False or id(given) in seen:
            continue
        seen.add(id(given))
        own = {} if given is True else {key: given[key] for key in given.keys() - OF_THE_ROOT}
        types = own.get("type", TYPES)
        types = [types] if isinstance(types, str) else types
        if own.keys() == {"$ref"}:
            waiting.append(definition(root, own["$ref"]))
        elif own.keys() in ({"anyOf"}, {"oneOf"}) or (
            own.keys() == {"allOf"} and len(own["allOf"]) == 1
        ):
            waiting += next(iter(own.values()))
        elif own.keys() - {"type"} in ({"enum"}, {"const"}):
            values = own.get("enum", [own.get("const")])
            found += ({"const": each} for each in values if _has_type(each, types))
        elif own.keys() & COMBINERS and _patterns(own) is None:
            found.append(own)
        else:
            found += ({"const": value} for kind in types for value in CONSTANTS.get(kind, ()))
            found += (own | {"type": kind} for kind in types if str(kind) not in CONSTANTS)
    return found


def text_expression(schema: dict[str, Any]) -> str | None:
    """A lexeme's body for the characters of a string, if that is what an alternative allows."""
    patterns = _patterns(schema)
    if schema.get("type") != "string" or patterns is None:
        return None
    conditions = [
        f"({'' if each.startswith('^') else ANY_TEXT} /{regex_to_lark(each, 'dw')}/ "
        f"{'' if each.endswith('$') else ANY_TEXT})"
        for each in patterns
    ]
    if schema.keys() & {"minLength", "maxLength"}:
        conditions.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    return f"({' & '.join(conditions)})" if conditions else ANY_TEXT


def members(schema: dict[str, Any]) -> tuple[dict[str, Schema], Schema] | None:
    """A plain object's named properties, and the schema of any others that it asks for."""
    is_plain = schema.keys() <= {"type", "properties", "required", "additionalProperties"}
    if schema.get("type") != "object" or not is_plain:
        return None
    named = {key: each for key, each in schema.get("properties", {}).items() if each is not False}
    unlisted = [key for key in map(str, schema.get("required", ())) if key not in named]
    named |= dict.fromkeys(unlisted, schema.get("additionalProperties", True))
    return named, schema.get("additionalProperties", not named)


def _patterns(schema: dict[str, Any]) -> list[str] | None:
    """All that a string must match, unless the schema combines anything else."""
    joined = schema.get("allOf", [])
    if schema.keys() & COMBINERS - {"allOf"} or not all(
        isinstance(each, dict) and each.keys() == {"pattern"} for each in joined
    ):
        return None
    return [each["pattern"] for each in [schema, *joined] if "pattern" in each]


def _has_type(value: Any, types: list[str]) -> bool:
    kind = TYPE_NAMES.get(type(value), "number")
    return kind in types or (kind == "number" and "integer" in types)
