"""How a model writes its reasoning and its tool calls, by its response template or its tokens."""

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
from triptych.models.processor import default_chat_template
from triptych_gateway.outputs.argument_types import ArgumentTypes, as_one_of

TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
# For a model with no format of its own. Many others have learnt these.
USUAL_CALL_TAGS = "<tool_call>", "</tool_call>"
TAG = re.compile(r"<[^<>\s]+>")
# A model with no response template has these if it has tokens for them.
REASONING_TAGS = [("[THINK]", "[/THINK]"), ("<think>", "</think>")]
NAME_FIRST_TAGS = "[TOOL_CALLS]", "[ARGS]"
# Special tokens that frame or pad a prompt's media, though no template writes them.
OF_MEDIA = re.compile(r"image|img|video|audio|vision|row_\d|pad\b", re.IGNORECASE)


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
    label_tokens: int
    end: Delimiter
    # Whether `start` is a special token. Any other may be mere text, but at an answer's opening.
    may_begin_anywhere: bool


class ResponseMarkup:
    """A model's delimiters, and the reader of what lies between those of a call."""

    def __init__(self, checkpoint: Checkpoint, chat_template: str | None = None) -> None:
        processor = checkpoint.family.processor
        chat_template = chat_template or default_chat_template(processor) or ""
        self._added_tokens: dict[str, int] = processor.tokenizer.get_added_vocab()
        fields = _response_fields(checkpoint)
        self.reasoning = self._find_reasoning(
            fields.get("reasoning_content") or fields.get("thinking"), processor.tokenizer
        )

        self.syntax = pb.CALL_SYNTAX_UNSPECIFIED
        self.inner = Delimiter("")  # the control token inside a call, if the syntax has one
        calls = fields.get("tool_calls")
        call_tags = _outer_tags(calls) if calls else None
        self._call_field = calls if call_tags else None
        if call_tags:
            self._find_syntax(calls)
        elif all(each in chat_template and each in self._added_tokens for each in NAME_FIRST_TAGS):
            self.syntax, self.inner = pb.CALL_SYNTAX_NAME_FIRST, self.delimiter(NAME_FIRST_TAGS[1])
            call_tags = NAME_FIRST_TAGS[0], ""  # the call ends with its arguments
        self.has_own_calls = call_tags is not None
        self.call_start, self.call_end = map(self.delimiter, call_tags or USUAL_CALL_TAGS)
        self.control_token_ids = self._find_control_tokens(checkpoint, chat_template)

    def _find_reasoning(self, field: Any, tokenizer: Any) -> ReasoningMarkup | None:
        label = ""
        if tags := _outer_tags(field) if field else None:
            label = next(iter(field.open_literals or ()), "").partition(tags[0])[2]
        else:
            with_tokens = (
                each for each in REASONING_TAGS if set(each) <= self._added_tokens.keys()
            )
            tags = next(with_tokens, None)
        if not tags:
            return None
        start, end = map(self.delimiter, tags)
        label_tokens = len(tokenizer.encode(label, add_special_tokens=False))
        token = tokenizer.added_tokens_decoder.get(start.token_id)
        return ReasoningMarkup(start, label, label_tokens, end, bool(token and token.special))

    def _find_syntax(self, field: Any) -> None:
        quotes = field.content_args.get("string_delims") or [[""]]
        if "<parameter=" in field.content_args.get("tag_pattern", ""):
            self.syntax = pb.CALL_SYNTAX_XML
        elif "call:" in field.open_re.pattern and quotes[0][0] in self._added_tokens:
            self.syntax, self.inner = pb.CALL_SYNTAX_BARE_KEYS, self.delimiter(quotes[0][0])

    def _find_control_tokens(self, checkpoint: Checkpoint, chat_template: str) -> frozenset[int]:
        """The special tokens that are no part of an answer. Others, such as DocTags, are."""
        tokenizer = checkpoint.family.processor.tokenizer
        named = list(tokenizer.special_tokens_map.values())
        kept = {each.token_id for each in self.delimiters}
        return frozenset(
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special
            and token_id not in kept
            and (
                token_id in checkpoint.eos_token_ids
                or token.content in named
                or token.content in chat_template
                or OF_MEDIA.search(token.content)
            )
        )

    @property
    def delimiters(self) -> list[Delimiter]:
        of_reasoning = [self.reasoning.start, self.reasoning.end] if self.reasoning else []
        every = [self.call_start, self.call_end, self.inner, *of_reasoning]
        return [each for each in every if each.text]

    def delimiter(self, text: str) -> Delimiter:
        return Delimiter(text, self._added_tokens.get(text))

    def read_calls(self, body: str, schemas: Mapping[str, Any]) -> list[pb.ToolCall]:
        """Read all that lies between a call's delimiters, in a form that `CallReader` cannot.

        That is JSON in another order, or the syntax of a tokenizer's own response template.
        Returns nothing if it does not parse. `schemas` has each tool's parameters.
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
            types, texts = ArgumentTypes(schemas.get(function["name"], {})), function["arguments"]
            function["arguments"] = {key: as_one_of(texts[key], types.of(key)) for key in texts}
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
    try:
        return dict(load_response_template(template).fields)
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
