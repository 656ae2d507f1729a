"""Checks a whole answer against its JSON schema, by the `jsonschema` package.

The schema is a stranger's, so the keywords that could run for hours there are replaced here, and
the check has a budget of time. No step of it holds the interpreter's lock for long.
"""

import decimal
import json
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from llguidance import LLMatcher, LLTokenizer

from triptych.errors import InvalidRequest
from triptych.settings import Limits
from triptych.structured_output.grammar import json_source, new_matcher
from triptych.structured_output.numbers import EXACT
from triptych.structured_output.schema import Schema, definition
from triptych.structured_output.string_formats import can_be_parsed, pattern_of

Errors = Iterator[ValidationError]
# A keyword's check takes the validator, the keyword's value, the instance and the keyword's schema.
KeywordCheck = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]

BYTES = LLTokenizer("byte")
BYTES_AT_ONCE = 64
MOST_DIGITS = 10_000  # of a quotient that `multipleOf` works out
TYPES = Draft202012Validator.TYPE_CHECKER.redefine(
    "integer", lambda _, value: isinstance(value, Decimal) and value == value.to_integral_value()
)


def load_answer(text: str) -> Any:
    """Parse an answer, with every number as an exact `Decimal`."""
    return json.loads(text, parse_float=EXACT.create_decimal, parse_int=EXACT.create_decimal)


class AnswerValidator:
    """One check of a parsed answer against a schema's plain form."""

    def __init__(self, root: dict[str, Any], limits: Limits) -> None:
        self._root = root
        self._limits = limits
        self._deadline = time.thread_time() + limits.max_format_seconds
        self._matchers: dict[str, LLMatcher] = {}  # by pattern
        self._reference_errors: dict[tuple[str, int], ValidationError | None] = {}

    def first_error(self, answer: Any) -> ValidationError | None:
        checks: dict[str, KeywordCheck] = Draft202012Validator.VALIDATORS | {
            "$ref": self._check_reference,
            "additionalProperties": self._check_additional_properties,
            "format": self._check_format,
            "pattern": self._check_pattern,
            "patternProperties": self._check_pattern_properties,
            "uniqueItems": _check_unique_items,
        }
        in_time = {keyword: partial(self._in_time, check) for keyword, check in checks.items()}
        validator_class = validators.extend(Draft202012Validator, in_time, type_checker=TYPES)
        with decimal.localcontext(EXACT, prec=MOST_DIGITS):
            return next(validator_class(self._root).iter_errors(answer), None)

    def _in_time(self, check: KeywordCheck, *arguments: Any) -> Iterable[ValidationError] | None:
        self._check_deadline()
        return check(*arguments)

    def _check_deadline(self) -> None:
        if time.thread_time() > self._deadline:
            raise InvalidRequest(
                "checking the answer against its JSON schema takes over "
                f"{self._limits.max_format_seconds:g} s (--max-format-seconds)"
            )

    def _check_reference(self, validator: Any, reference: str, instance: Any, _: Schema) -> Errors:
        """Each verdict is kept, or every level of a recursive union would double the work."""
        key = reference, id(instance)
        if key not in self._reference_errors:
            errors = validator.descend(instance, definition(self._root, reference))
            self._reference_errors[key] = next(errors, None)
        if error := self._reference_errors[key]:
            yield ValidationError(error.message, validator=error.validator, path=error.path)

    def _check_pattern(self, _: Any, pattern: str, instance: Any, __: Schema) -> Errors:
        if isinstance(instance, str) and not self._matches(pattern, instance):
            yield ValidationError("it does not match")

    def _check_format(self, _: Any, name: str, instance: Any, schema: dict[str, Any]) -> Errors:
        if not isinstance(instance, str) or "const" in schema or "enum" in schema:
            return
        pattern = pattern_of(name)
        if (pattern and not self._matches(pattern, instance)) or not can_be_parsed(instance, name):
            yield ValidationError(f"it is no {name}")

    def _check_pattern_properties(
        self, validator: Any, schemas: dict[str, Schema], instance: Any, _: Schema
    ) -> Errors:
        for name in instance if isinstance(instance, dict) else ():
            for pattern, schema in schemas.items():
                if self._matches(pattern, name):
                    yield from validator.descend(instance[name], schema, path=name)

    def _check_additional_properties(
        self, validator: Any, additional: Schema, instance: Any, schema: dict[str, Any]
    ) -> Errors:
        for name in instance if isinstance(instance, dict) else ():
            is_listed = name in schema.get("properties", {})
            patterns = schema.get("patternProperties", {})
            if not is_listed and not any(self._matches(pattern, name) for pattern in patterns):
                yield from validator.descend(instance[name], additional, path=name)

    def _matches(self, pattern: str, text: str) -> bool:
        """llguidance reads a pattern as sampling did, and unlike `re` it never backtracks."""
        if pattern not in self._matchers:
            source = json_source({"type": "string", "pattern": pattern})
            self._matchers[pattern] = new_matcher(BYTES, source, self._limits.max_format_states)
        matcher = self._matchers[pattern].deep_copy()
        quoted = json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
        data = quoted.encode(errors="surrogatepass")
        for start in range(0, len(data), BYTES_AT_ONCE):
            self._check_deadline()
            if not matcher.consume_tokens(list(data[start : start + BYTES_AT_ONCE])):
                return False
        return matcher.is_accepting()


def _check_unique_items(_: Any, is_asked: bool, instance: Any, __: Schema) -> Errors:
    """By hashing, where the package would compare every pair of objects."""
    if is_asked and isinstance(instance, list):
        distinct = {_hashable(item) for item in instance}
        if len(distinct) < len(instance):
            yield ValidationError("it repeats an item")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _hashable(inner)) for name, inner in value.items())
    if isinstance(value, list):
        return "array", *map(_hashable, value)
    return isinstance(value, bool), value  # or `true` would equal 1
