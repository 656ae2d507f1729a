"""Gives types to arguments that a model writes as bare text, in which 007 may be a string."""

import json
from typing import Any

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# What schemas that were written by hand, or from a function's signature, call those types.
OTHER_NAMES = {
    **{kind.__name__: name for kind, name in TYPE_NAMES.items()},
    **{name: name for name in TYPE_NAMES.values()},
    "double": "number",
    "long": "integer",
    "tuple": "array",
}
# A template that prints earlier calls with Python's `str` teaches its model these.
PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}


class ArgumentTypes:
    """The types that a tool's schema gives its parameters."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema
        self._objects = _alternatives(schema, schema)

    def names(self) -> set[str]:
        return {name for each in self._objects for name in _properties(each)}

    def of(self, name: str) -> set[str]:
        declared = [
            _properties(each).get(name, each.get("additionalProperties")) for each in self._objects
        ]
        options = _alternatives({"anyOf": declared}, self._schema)
        return {kind for each in options for kind in _types(each)}


def as_one_of(text: str, types: set[str]) -> Any:
    """A value that fits none of its parameter's types stays text, for the tool to refuse."""
    try:
        value = json.loads(PYTHON_SPELLINGS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    kind = TYPE_NAMES[type(value)]
    if kind in ("integer", "number"):
        is_whole = kind == "integer" or value.is_integer()
        if "number" in types:
            return value
        if "integer" in types and is_whole:
            return int(value)
    elif kind != "string" and kind in types:
        return value
    # A parameter of any type takes whatever the text is in JSON.
    return text if types or kind == "string" else value


def _alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or is combined from."""
    found: dict[int, dict[str, Any]] = {}
    waiting = [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict) and id(each) not in found:
            found[id(each)] = each
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _as_list(each.get(keyword))
            if "$ref" in each:
                waiting.append(_follow(str(each["$ref"]), root))
    return list(found.values())


def _follow(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def _types(schema: dict[str, Any]) -> list[str]:
    declared = (OTHER_NAMES.get(str(each).lower()) for each in _as_list(schema.get("type")))
    values = [*_as_list(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]
    return [
        *filter(None, declared),
        *(TYPE_NAMES.get(type(value), "number") for value in values),
        *(["null"] if schema.get("nullable") else []),
    ]


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    """Only a strict tool's schema has been checked, so any keyword may hold anything."""
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * (value is not None)
