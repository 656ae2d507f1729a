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
# A template that prints earlier calls with Python's `str` teaches its model these.
PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}


def typed_arguments(texts: dict[str, str], schema: dict[str, Any]) -> dict[str, Any]:
    """A value that fits none of its parameter's types stays text, for the tool to refuse."""
    objects = _alternatives(schema, schema)
    typed = {}
    for name, text in texts.items():
        declared = [
            each.get("properties", {}).get(name, each.get("additionalProperties"))
            for each in objects
        ]
        types = {
            kind for each in _alternatives({"anyOf": declared}, schema) for kind in _types(each)
        }
        typed[name] = _as_one_of(text, types)
    return typed


def _as_one_of(text: str, types: set[str]) -> Any:
    try:
        value = json.loads(PYTHON_SPELLINGS.get(text.strip(), text))
    except ValueError:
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
            waiting += [*each.get("anyOf", ()), *each.get("oneOf", ()), *each.get("allOf", ())]
            if "$ref" in each:
                waiting.append(_follow(each["$ref"], root))
    return list(found.values())


def _follow(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step, {})
    return target


def _types(schema: dict[str, Any]) -> list[str]:
    declared = schema.get("type", [])
    values = [*schema.get("enum", ()), *([schema["const"]] if "const" in schema else [])]
    return [
        *([declared] if isinstance(declared, str) else declared),
        *(TYPE_NAMES.get(type(value), "number") for value in values),
        *(["null"] if schema.get("nullable") else []),
    ]
