"""How a model writes its reasoning and its tool calls, as transformers' response templates say."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import load_response_template

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych_gateway.outputs.argument_types import typed_arguments

TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
# For a model with no format of its own. Many others have learnt these.
USUAL_CALL_TAGS = "<tool_call>", "</tool_call>"
TAG = re.compile(r"<[^<>\s]+>")
# transformers' patterns refuse a hyphen in a name, and strip a value's own indentation.
PATTERN_CORRECTIONS = {
    r"(?P<name>\w+)": r"(?P<name>[\w.:-]+)",
    r"\s*(?P<value>.*?)\s*": r"\n?(?P<value>.*?)\n?",
}


@dataclass(frozen=True)
class Delimiter:
    """What begins or ends a part of an answer.

    If the model has a token for it, only that token counts, and its spelling is ordinary text.
    """

    text: str
    token_id: int | None = None

    def to_message(self) -> pb.Marker:
        if self.token_id is None:
            return pb.Marker(text=self.text)
        return pb.Marker(token_id=self.token_id)


@dataclass(frozen=True)
class ReasoningMarkup:
    """The delimiters of a model's reasoning."""

    start: Delimiter
    label: str  # what follows `start`, and is not reasoning yet
    end: Delimiter


class ResponseMarkup:
    """A model's delimiters, and the reader of what lies between those of a call."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizer = checkpoint.family.processor.tokenizer
        self._added_tokens: dict[str, int] = tokenizer.get_added_vocab()
        fields = _response_fields(checkpoint)

        self.reasoning = None
        thinking = fields.get("reasoning_content") or fields.get("thinking")
        if thinking and (tags := _outer_tags(thinking)):
            label = next(iter(thinking.open_literals or ()), "").partition(tags[0])[2]
            self.reasoning = ReasoningMarkup(
                self.delimiter(tags[0]), label, self.delimiter(tags[1])
            )

        calls = fields.get("tool_calls")
        call_tags = _outer_tags(calls) if calls else None
        self._call_field = calls if call_tags else None
        self.call_start, self.call_end = map(self.delimiter, call_tags or USUAL_CALL_TAGS)

    @property
    def has_own_calls(self) -> bool:
        return self._call_field is not None

    @property
    def delimiters(self) -> list[Delimiter]:
        of_reasoning = [self.reasoning.start, self.reasoning.end] if self.reasoning else []
        return [self.call_start, self.call_end, *of_reasoning]

    def delimiter(self, text: str) -> Delimiter:
        return Delimiter(text, self._added_tokens.get(text))

    def read_calls(self, body: str, schemas: Mapping[str, Any]) -> list[pb.ToolCall]:
        """Read what lies between a call's delimiters. Returns nothing if that does not parse.

        `schemas` has each tool's parameters, for a format whose values have no types.
        """
        for read in (self._read_own_format, _read_json):
            try:
                return [_as_message(function) for function in read(body, schemas)]
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                continue
        return []

    def _read_own_format(self, body: str, schemas: Mapping[str, Any]) -> list[dict[str, Any]]:
        if not (field := self._call_field):
            raise ValueError("the model has no format of its own")
        markup = self.call_start.text + body + self.call_end.text
        opening = field.open_re.match(markup)
        *_, closing = field.close_re.finditer(markup)
        if not opening or closing.end() != len(markup):
            raise ValueError("the call does not begin or end as it should")
        contents = markup[opening.end() : closing.start()]
        has_bare_values = field.content == "xml-inline"
        if has_bare_values:
            _check_only_tags(contents, field.content_args["tag_pattern"])
        parsed = process_field(contents, field, opening.groupdict() | closing.groupdict())
        functions = [
            each["function"] for each in (parsed if isinstance(parsed, list) else [parsed])
        ]
        for function in functions if has_bare_values else ():
            schema = schemas.get(function["name"], {})
            function["arguments"] = typed_arguments(function["arguments"], schema)
        return functions


def _read_json(body: str, schemas: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The form that a model is told to use when its chat template takes no tools."""
    return [json.loads(body)]


def _as_message(function: dict[str, Any]) -> pb.ToolCall:
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):  # some models quote them, as OpenAI's API does
        arguments = json.loads(arguments)
    has_other_fields = function.keys() - {"name", "arguments"}
    if (
        has_other_fields
        or not isinstance(arguments, dict)
        or not TOOL_NAME.fullmatch(function["name"])
    ):
        raise ValueError("a call is a name and an object of arguments")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return pb.ToolCall(name=function["name"], arguments=text)


def _check_only_tags(contents: str, tag_pattern: str) -> None:
    """transformers would skip a broken tag, and so lose an argument."""
    tag, position = re.compile(rf"\s*(?:{tag_pattern})", re.DOTALL), 0
    while match := tag.match(contents, position):
        position = match.end()
    if contents[position:].strip():
        raise ValueError("there is text outside the arguments' tags")


def _response_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    template = get_response_template(checkpoint.family.processor, checkpoint.config)
    if template is None:
        return {}
    text = json.dumps(template)
    for wrong, right in PATTERN_CORRECTIONS.items():
        text = text.replace(json.dumps(wrong)[1:-1], json.dumps(right)[1:-1])
    try:
        return dict(load_response_template(json.loads(text)).fields)
    except ValueError as error:
        raise StartupError(f"the tokenizer's response_template is wrong: {error}") from None


def _outer_tags(field: Any) -> tuple[str, str] | None:
    """The first tag of a field's opening and the last of its closing, if it has both."""
    if not (field.open_re and field.close_re):
        return None
    opening, closing = (
        TAG.findall(re.sub(r"\\(\W)", r"\1", re.sub(r"\(\?P<\w+>", "(", pattern.pattern)))
        for pattern in (field.open_re, field.close_re)
    )
    return (opening[0], closing[-1]) if opening and closing else None
