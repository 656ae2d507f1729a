"""Splits one answer into reasoning, text and tool calls as its tokens come, reading each once.

transformers' `ResponseParser` presents a call that was cut off as whole, raises on a broken one,
and takes a `<think>` in the middle of an answer for reasoning.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from triptych import v1 as pb
from triptych_gateway.outputs.detokenizer import Detokenizer, TextDecoder
from triptych_gateway.outputs.markup import Delimiter, ResponseMarkup

# How a call is written under a grammar. Its arguments are passed on exactly as they were sampled.
CONSTRAINED_CALL = re.compile(r'\n\{"name": "([^"]+)", "arguments": (\{.*\})\}\n?', re.DOTALL)


class Section(Enum):
    """The part of an answer that the model is writing."""

    OPENING = auto()  # nothing but whitespace yet, so reasoning may still begin
    LABEL = auto()  # just after the reasoning's delimiter
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(frozen=True)
class ParsingPlan:
    """What to look for in a request's answers."""

    markup: ResponseMarkup
    first_section: Section
    tool_schemas: Mapping[str, Any] = field(default_factory=dict)  # if empty, no call is read
    parallel_calls: bool = True
    has_text_format: bool = False  # the text is then exactly what the format allowed
    # If calls are written under a grammar, the schema that each strict tool's arguments must pass.
    strict_schemas: Mapping[str, str] | None = None


class TrimmedText:
    """A stream of text that holds back trailing whitespace, which may turn out to be markup."""

    def __init__(self, drops_leading: bool) -> None:
        self.has_begun = False
        self.drops_leading = drops_leading
        self._ready: list[str] = []
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if self.drops_leading and not self.has_begun:
            text = text.lstrip()
        if body := text.rstrip():
            self.release()
            self._ready.append(body)
            self.has_begun = True
        self._held.append(text[len(body) :])

    def release(self) -> None:
        self._ready += self._held
        self.discard()

    def discard(self) -> None:
        self._held = []

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class AnswerParser:
    """A `TextDecoder` that gives only an answer's text, and sets its reasoning and calls aside.

    A call counts only once it has been closed and has parsed. Otherwise its markup is text.
    """

    def __init__(
        self,
        plan: ParsingPlan,
        detokenizer: Detokenizer,
        new_decoder: Callable[[], TextDecoder],
        count_reasoning_token: Callable[[], None],
    ) -> None:
        self.plan = plan
        self.calls: list[pb.ToolCall] = []
        self.reasoning = TrimmedText(drops_leading=True)
        self._text = TrimmedText(drops_leading=False)
        self._detokenizer = detokenizer
        self._new_decoder = new_decoder
        self._decoder = new_decoder()
        self._count_reasoning_token = count_reasoning_token
        self._section = plan.first_section
        self._undecided = ""  # it may be the beginning of a delimiter that has no token
        self._call_pieces: list[str] = []
        self._ends_with_call = False
        self._call_end = plan.markup.call_end
        if plan.strict_schemas is not None and self._call_end.token_id is None:
            # A JSON string may hold the delimiter, but not at the start of a line.
            self._call_end = Delimiter("\n" + self._call_end.text)

    @property
    def is_complete(self) -> bool:
        """Whether the answer has made the only call that it may, and no grammar will end it."""
        return (
            bool(self.calls) and not self.plan.parallel_calls and self.plan.strict_schemas is None
        )

    def push(self, token_id: int) -> str:
        was_reasoning = self._section in (Section.LABEL, Section.REASONING)
        for delimiter, cross in self._exits().items():
            if delimiter.token_id == token_id:
                self._settle()
                cross()
                # A call's own control tokens, such as quotation marks, are part of it.
                in_call = self._section is Section.CALL
                self._decoder = self._detokenizer.exact_stream() if in_call else self._new_decoder()
                break
        else:
            self._scan(self._decoder.push(token_id))
        if was_reasoning or self._section is Section.LABEL:
            self._count_reasoning_token()
        return self._text.take()

    def flush(self) -> str:
        self._settle()
        if self._section is Section.CALL:
            self._write_text(self.plan.markup.call_start.text + "".join(self._call_pieces))
        if not self._ends_with_call:
            self._text.release()
        return self._text.take()

    def _exits(self) -> dict[Delimiter, Callable[[], None]]:
        """The delimiters that can come next, each with what to do on crossing it."""
        markup, section = self.plan.markup, self._section
        exits: dict[Delimiter, Callable[[], None]] = {}
        if section is Section.CALL:
            return {self._call_end: self._end_call}
        if markup.reasoning and section in (Section.LABEL, Section.REASONING):
            if section is Section.LABEL and markup.reasoning.label:
                exits[Delimiter(markup.reasoning.label)] = self._end_label
            return exits | {markup.reasoning.end: self._end_reasoning}
        if markup.reasoning and section is Section.OPENING:
            exits[markup.reasoning.start] = self._begin_reasoning
        is_in_formatted_text = self.plan.has_text_format and self._text.has_begun
        if self.plan.tool_schemas and not is_in_formatted_text:
            exits[markup.call_start] = self._begin_call
        return exits

    def _scan(self, piece: str) -> None:
        """Write new text, and cross any delimiters in it that have no token."""
        text, self._undecided = self._undecided + piece, ""
        while text:
            exits = {
                each.text: cross for each, cross in self._exits().items() if each.token_id is None
            }
            start = _first_possible_start(text, list(exits))
            if start:  # writing may change which delimiters can come next
                self._write(text[:start])
                text = text[start:]
            elif found := next((each for each in exits if text.startswith(each)), None):
                exits[found]()
                text = text.removeprefix(found)
            else:
                text, self._undecided = "", text

    def _settle(self) -> None:
        """Write all that is held back for the tokens after it."""
        self._scan(self._decoder.flush())
        text, self._undecided = self._undecided, ""
        self._write(text)

    def _write(self, text: str) -> None:
        if not text:
            return
        if self._section is Section.CALL:
            self._call_pieces.append(text)
        elif self._section in (Section.LABEL, Section.REASONING):
            self._section = Section.REASONING
            self.reasoning.write(text)
        else:
            self._write_text(text)

    def _write_text(self, text: str) -> None:
        if self.is_complete:
            return
        self._text.write(text)
        if not text.isspace():
            self._section, self._ends_with_call = Section.TEXT, False

    def _begin_reasoning(self) -> None:
        self._text.discard()
        self._section = Section.LABEL

    def _end_label(self) -> None:
        self._section = Section.REASONING

    def _end_reasoning(self) -> None:
        self._text.drops_leading = not self.plan.has_text_format
        self._section = Section.TEXT

    def _begin_call(self) -> None:
        self._section, self._call_pieces = Section.CALL, []

    def _end_call(self) -> None:
        self._section = Section.TEXT
        body = "".join(self._call_pieces)
        if not (calls := self._read_calls(body)):
            self._write_text(self.plan.markup.call_start.text + body + self._call_end.text)
            return
        self._text.discard()
        self._text.drops_leading = self._ends_with_call = True
        for call in calls:
            if not self.is_complete:
                call.id, call.index = f"call_{secrets.token_hex(12)}", len(self.calls)
                self.calls.append(call)

    def _read_calls(self, body: str) -> list[pb.ToolCall]:
        if self.plan.strict_schemas is None:
            return self.plan.markup.read_calls(body, self.plan.tool_schemas)
        match = CONSTRAINED_CALL.fullmatch(body)
        return [pb.ToolCall(name=match[1], arguments=match[2])] if match else []


def _first_possible_start(text: str, delimiters: list[str]) -> int:
    """The first place where a delimiter is, or may be once more text has come; else the end."""
    for start in range(len(text) if delimiters else 0):
        if any(each.startswith(text[start : start + len(each)]) for each in delimiters):
            return start
    return len(text)
