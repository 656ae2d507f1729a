"""The ways that OpenAI's, vLLM's and SGLang's clients ask for structured output."""

import json
from typing import Any, Literal

from pydantic import Field

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.json_text import LongFloat
from triptych_gateway.api.json_body import JsonObject
from triptych_gateway.api.openai import unsupported

Schema = dict[str, Any] | str


class NamedSchema(JsonObject):
    """The `json_schema` of a `response_format`. Its name and `strict` change nothing here."""

    body: Schema = Field(alias="schema")


class ResponseFormat(JsonObject):
    """OpenAI's way of asking for a format."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: Schema | None = Field(None, alias="schema")  # llama.cpp's place for it

    def formats(self) -> list[pb.OutputFormat]:
        schema = self.json_schema.body if self.json_schema else self.bare_schema
        if self.type == "json_schema" and schema is None:
            raise InvalidRequest("response_format needs json_schema.schema")
        return _formats(json_object=self.type == "json_object" and schema is None, schema=schema)


class StructuredOutputs(JsonObject):
    """vLLM's way of asking for a format."""

    unsupported = unsupported.IN_STRUCTURED_OUTPUTS

    json_object: bool | None = None
    json_schema: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)

    def formats(self) -> list[pb.OutputFormat]:
        if not (formats := _formats(self.json_object, self.json_schema, self.regex, self.choice)):
            raise InvalidRequest("structured_outputs needs json, json_object, regex or choice")
        return formats


class FormatFields(JsonObject):
    """Every field of a request that can ask for a format. At most one of them may."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, fail_fast=True)
    regex: str | None = None

    def output_format(self) -> pb.OutputFormat | None:
        formats = _formats(None, self.guided_json, self.guided_regex, self.guided_choice)
        formats += _formats(regex=self.regex)
        for nested in (self.response_format, self.structured_outputs):
            formats += nested.formats() if nested else []
        if len(formats) > 1:
            raise InvalidRequest("the request asks for more than one output format")
        return formats[0] if formats else None


def _formats(
    json_object: bool | None = None,
    schema: Schema | None = None,
    regex: str | None = None,
    choices: list[str] | None = None,
) -> list[pb.OutputFormat]:
    given: dict[str, Any] = {
        "json_object": json_object or None,
        "json_schema": as_written(schema) if isinstance(schema, dict) else schema,
        "regex": regex,
        "choices": None if choices is None else pb.Choices(texts=choices),
    }
    return [pb.OutputFormat(**{kind: value}) for kind, value in given.items() if value is not None]


def as_written(value: Any) -> str:
    """A parsed schema as text again, with every digit that the client gave its numbers."""
    if isinstance(value, dict):
        members = (f"{json.dumps(name)}: {as_written(inner)}" for name, inner in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_written(inner) for inner in value) + "]"
    return value.text if isinstance(value, LongFloat) else json.dumps(value)
