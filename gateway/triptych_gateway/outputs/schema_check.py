"""Checks each whole answer against its JSON schema, for what sampling could not enforce."""

import asyncio
from collections.abc import Mapping
from functools import cached_property
from json import JSONDecodeError
from typing import Any

from triptych.errors import InvalidRequest
from triptych.settings import Limits
from triptych.structured_output.schema import read_schema
from triptych.structured_output.validation import AnswerValidator, load_answer


class AnswerChecks:
    """The schemas that a request's text and its strict calls must pass."""

    def __init__(self, text_schema: str, call_schemas: Mapping[str, str], limits: Limits) -> None:
        self.text = SchemaCheck(text_schema, limits, "answer") if text_schema else None
        self.calls = {
            name: SchemaCheck(schema, limits, f"call to {name}")
            for name, schema in call_schemas.items()
        }


class SchemaCheck:
    """The check that a request's answers pass before they count as finished.

    It takes one answer at a time, so that a request never has more than one of the threads.
    """

    def __init__(self, schema_text: str, limits: Limits, subject: str) -> None:
        self._subject = subject
        self._schema_text = schema_text
        self._limits = limits
        self._one_at_a_time = asyncio.Lock()

    async def check(self, text: str) -> None:
        """Raises `InvalidRequest`, since no worker is at fault and another would say the same."""
        async with self._one_at_a_time:
            fault = await asyncio.to_thread(self._find_fault, text)
        if fault:
            raise InvalidRequest(f"the model's {self._subject} {fault}")

    @cached_property
    def _schema(self) -> dict[str, Any]:
        return read_schema(self._schema_text)

    def _find_fault(self, text: str) -> str | None:
        try:
            answer = load_answer(text)
            error = AnswerValidator(self._schema, self._limits).first_error(answer)
        except JSONDecodeError as reason:
            return f"is not whole JSON, as when `stop` or `stop_token_ids` ends it: {reason}"
        except RecursionError:
            return "is nested too deeply to be checked against its JSON schema"
        if error is None:
            return None
        keyword = error.validator or "false"  # that schema has no keyword
        return (
            f"breaks the JSON schema's `{keyword}` at {error.json_path[:200]}: "
            f"{error.message[-200:]}"
        )
