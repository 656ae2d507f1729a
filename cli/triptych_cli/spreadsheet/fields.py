"""Lays a schema's answers out as rows and columns."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

Keys = tuple[str, ...]  # the way to a value, without the index of the list that makes the rows
Value = str | int | Decimal | bool | None

OWN_COLUMNS = ("file", "review")
MOST_DEPTH = 8  # at which a recursive schema is left to its answers


@dataclass(frozen=True)
class Cell:
    """One value of an answer. A list within a row is one value, as JSON."""

    value: Value
    confidence: float
    is_copied: bool  # from the page, unlike a choice among options
    question: str = ""  # that asks for it alone. None can single out an item of a list.

    @property
    def is_checkable(self) -> bool:
        """Whether it could be found in a text."""
        return self.is_copied and bool(self.value) and self.value is not True


class FieldLayout:
    """A schema's columns. If it has just one list of objects, or is a list, each item is a row."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = schema
        leaves = dict(self._leaves(schema, ()))
        lists = [
            keys
            for keys, leaf in leaves.items()
            if "items" in leaf and (not keys or "properties" in self._resolved(leaf["items"]))
        ]
        self._list = lists[0] if len(lists) == 1 else None
        self._schemas: dict[Keys, dict[str, Any]] = {}
        for keys, leaf in leaves.items():
            self._schemas |= (
                self._leaves(leaf["items"], keys) if keys == self._list else {keys: leaf}
            )

    @property
    def names(self) -> list[str]:
        """Answers may have more, if the schema allows that."""
        return list(map(column_name, self._schemas))

    def rows(self, answer: str, confidence: dict[str, float]) -> list[dict[str, Cell]]:
        shared: dict[str, Cell] = {}
        items: list[dict[str, Cell]] = []

        def add(row: dict[str, Cell], value: Any, keys: Keys, pointer: str) -> None:
            if row is shared and keys == self._list and isinstance(value, list) and value:
                for index, item in enumerate(value):
                    items.append({})
                    add(items[-1], item, keys, f"{pointer}/{index}")
            elif isinstance(value, dict) and value:
                for key, each in value.items():
                    step = key.replace("~", "~0").replace("/", "~1")
                    add(row, each, (*keys, key), f"{pointer}/{step}")
            else:
                cell = self._cell(value, keys, pointer, confidence)
                question = self._question(keys) if row is shared and keys else ""
                row[column_name(keys)] = replace(cell, question=question)

        add(shared, json.loads(answer, parse_float=Decimal), (), "")
        return [shared | item for item in items] or [shared]

    def _cell(self, value: Any, keys: Keys, pointer: str, confidence: dict[str, float]) -> Cell:
        if isinstance(value, list | dict):
            inside = (each for at, each in confidence.items() if f"{at}/".startswith(f"{pointer}/"))
            text = json.dumps(value, ensure_ascii=False, default=float)
            return Cell(text, min(inside, default=0), is_copied=False)
        is_choice = bool(self._schemas.get(keys, {}).keys() & {"enum", "const"})
        return Cell(value, confidence.get(pointer, 0), is_copied=not is_choice)

    def _question(self, keys: Keys) -> str:
        if description := str(self._schemas.get(keys, {}).get("description", "")).strip(" .?"):
            return f"What is {description[0].lower()}{description[1:]}?"
        return f'What is the "{" ".join(keys)}" in this document? Answer briefly.'

    def _leaves(self, schema: Any, keys: Keys) -> Iterator[tuple[Keys, dict[str, Any]]]:
        schema = self._resolved(schema)
        if not schema.get("properties") or len(keys) == MOST_DEPTH:
            if keys or schema.get("type") != "object":
                yield keys, schema
            return
        for key, each in schema["properties"].items():
            yield from self._leaves(each, (*keys, key))

    def _resolved(self, schema: Any) -> dict[str, Any]:
        """Without the references and optionals that pydantic wraps a type in."""
        described = isinstance(schema, dict) and schema.get("description")
        for _ in range(MOST_DEPTH):
            match schema:
                case {"$ref": str(reference)} if reference.startswith("#"):
                    schema = self._root
                    for step in reference.split("/")[1:]:
                        schema = schema.get(step) if isinstance(schema, dict) else None
                case {"anyOf": [only, {"type": "null"}] | [{"type": "null"}, only]} | {
                    "allOf": [only]
                }:
                    schema = only
        inner = schema if isinstance(schema, dict) else {}
        return inner | {"description": described} if described else inner


def column_name(keys: Keys) -> str:
    """Keys that could be taken for another column's are written as a JSON pointer."""
    name = ".".join(keys) if keys else "value"
    if (
        name in OWN_COLUMNS
        or any("." in key or "/" in key for key in keys)
        or "confidence" in keys[1:]
    ):
        return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
    return name
