"""Splits one answer into reasoning, text and tool calls as its tokens come, reading each once.

transformers' `ResponseParser` presents a call that was cut off as whole, raises on a broken one,
and takes a `<think>` in the middle of an answer for reasoning.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from triptych import v1 as pb
from triptych_gateway.outputs.call_reader import INNER, CallReader, new_call_id
from triptych_gateway.outputs.detokenizer import Detokenizer, TextDecoder
from triptych_gateway.outputs.markup import Delimiter, ResponseMarkup
from triptych_gateway.outputs.trimmed_text import TrimmedText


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
    may_retract_calls: bool = True  # or a long call that fails cannot come as text instead
    unenforced_budget: int | None = None  # for reasoning whose end is no single token


class AnswerParser:
    """A `TextDecoder` that gives only an answer's text, and sets its reasoning and calls aside.

    A call counts only once it is whole and has parsed. Otherwise its markup is text. One inside the
    reasoning is a draft, which counts only if the model then says nothing more.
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
        self._ends_with_call = False
        self._reasoning_tokens = 0
        self._is_plain = False  # only text can come, until reasoning begins late
        self._late_start = Delimiter("")
        if plan.markup.reasoning and plan.markup.reasoning.may_begin_anywhere:
            self._late_start = plan.markup.reasoning.start
        self._call: CallReader | None = None
        self._call_pieces: list[str] = []  # as the model wrote them
        self._around_call = Section.TEXT
        self._drafts: list[pb.ToolCall] = []
        self._drafts_markup: list[str] = []
        self.fault = ""  # why the answer must fail

    @property
    def is_complete(self) -> bool:
        """Whether it has failed, or made the only call that it may and no grammar will end it."""
        is_single = not self.plan.parallel_calls and self.plan.strict_schemas is None
        return bool(self.fault or (self.calls and is_single))

    @property
    def long_call(self) -> CallReader | None:
        """The call that is being written, once it is worth showing."""
        call, counts = self._call, self._around_call is Section.TEXT and not self.is_complete
        return call if call and call.is_long and counts else None

    def push(self, token_id: int) -> str:
        if self._is_plain and token_id != self._late_start.token_id:
            return self._decoder.push(token_id)
        was_reasoning = self._is_reasoning
        for delimiter, cross in self._exits().items():
            if delimiter.token_id == token_id:
                self._settle()
                cross()
                # A call's own control tokens are part of it.
                in_call = self._section is Section.CALL
                self._decoder = self._detokenizer.exact_stream() if in_call else self._new_decoder()
                break
        else:
            self._scan(self._decoder.push(token_id))
        if was_reasoning or self._section is Section.LABEL:
            self._count_reasoning()
        is_in_text = self._section is Section.TEXT and self._text.has_begun
        self._is_plain = is_in_text and not self.plan.tool_schemas
        if self._is_plain:
            self._text.release()
        return self._text.take()

    def end_turn(self) -> None:
        """The model has stopped by itself, so it has left out whatever delimiter is missing."""
        self._settle()
        if self._section is Section.CALL:
            self._close_call("")
        drafts, self._drafts, self._drafts_markup = self._drafts, [], []
        self._accept(drafts)

    def flush(self) -> str:
        self._settle()
        if self._section is Section.CALL and not self._is_committed:
            self._section = self._around_call
            self._write(self._call_markup(""))
        self._drop_drafts()
        if not self._ends_with_call:
            self._text.release()
        return self._text.take()

    @property
    def _is_reasoning(self) -> bool:
        section = self._around_call if self._section is Section.CALL else self._section
        return section in (Section.LABEL, Section.REASONING)

    @property
    def _is_committed(self) -> bool:
        return bool(self.long_call) and not self.plan.may_retract_calls

    def _count_reasoning(self) -> None:
        self._count_reasoning_token()
        self._reasoning_tokens += 1
        budget = self.plan.unenforced_budget
        if budget is not None and self._reasoning_tokens > budget and self._is_reasoning:
            self.fault = (
                "the reasoning has passed its budget, and this model has no token that ends it"
            )

    def _exits(self) -> dict[Delimiter, Callable[[], None]]:
        """The delimiters that can come next, each with what to do on crossing it."""
        markup, section = self.plan.markup, self._section
        exits: dict[Delimiter, Callable[[], None]] = {}
        if markup.reasoning and self._is_reasoning:
            if section is Section.LABEL and markup.reasoning.label:
                exits[Delimiter(markup.reasoning.label)] = self._end_label
            exits[markup.reasoning.end] = self._end_reasoning
        elif markup.reasoning and section is Section.OPENING:
            exits[markup.reasoning.start] = self._begin_reasoning
        elif self._late_start.text and section is Section.TEXT:
            exits[self._late_start] = self._begin_reasoning
        is_in_formatted_text = self.plan.has_text_format and self._text.has_begun
        is_past_the_grammar = self._is_reasoning and self.plan.strict_schemas is not None
        if self.plan.tool_schemas and not (is_in_formatted_text or is_past_the_grammar):
            exits[markup.call_start] = self._begin_call
        if section is Section.CALL:
            of_call = {markup.call_end: self._end_call, markup.inner: self._cross_inner}
            exits |= {each: cross for each, cross in of_call.items() if each.text}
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
            self._write_call(text, text)
        elif self._drafts and text.isspace():
            self._drafts_markup.append(text)
        elif self._is_reasoning:
            self._drop_drafts()
            self._section = Section.REASONING
            self.reasoning.write(text)
        else:
            self._drop_drafts()
            self._write_text(text)

    def _write_text(self, text: str) -> None:
        if self.is_complete:
            return
        self._text.write(text)
        if not text.isspace():
            self._section, self._ends_with_call = Section.TEXT, False

    def _begin_reasoning(self) -> None:
        if not self._text.has_begun:
            self._text.discard()
        self._section = Section.LABEL

    def _end_label(self) -> None:
        self._section = Section.REASONING

    def _end_reasoning(self) -> None:
        if self._section is Section.CALL:
            self._close_call("")
        self._text.drops_leading = not self.plan.has_text_format
        self._section = Section.TEXT

    def _begin_call(self) -> None:
        if call := self._call:
            if call.name and not call.is_whole:  # the tag is part of an argument
                self._write(self.plan.markup.call_start.text)
                return
            self._close_call("")
        self._around_call = Section.REASONING if self._is_reasoning else Section.TEXT
        if not self._is_reasoning:
            self._drop_drafts()
        self._call = CallReader(self.plan.markup.syntax, self.plan.tool_schemas)
        self._section, self._call_pieces = Section.CALL, []

    def _cross_inner(self) -> None:
        self._write_call(self.plan.markup.inner.text, INNER)

    def _write_call(self, written: str, as_read: str) -> None:
        assert self._call
        self._call_pieces.append(written)
        self._call.feed(as_read)
        if self._call.is_whole and not self.plan.markup.call_end.text:
            rest, self._call.unread = self._call.unread, ""
            self._call_pieces[-1] = written.removesuffix(rest)
            self._close_call("")
            self._write(rest)

    def _end_call(self) -> None:
        closing = self.plan.markup.call_end.text
        if self._call and self._call.is_in_string:
            self._write(closing)
        else:
            self._close_call(closing)

    def _close_call(self, closing: str) -> None:
        assert self._call
        reader, is_committed = self._call, self._is_committed
        self._call, self._section = None, self._around_call
        if reader.name:
            calls = [call] if (call := reader.close()) else []
        else:
            calls = self.plan.markup.read_calls("".join(self._call_pieces), self.plan.tool_schemas)
        if calls and self._is_reasoning:
            self._drafts += calls
            self._drafts_markup.append(self._call_markup(closing))
        elif calls:
            self._accept(calls)
        elif is_committed:
            self.fault = f"the model's call to {reader.name} is not valid, so do not run it"
        else:
            self._write(self._call_markup(closing))

    def _call_markup(self, closing: str) -> str:
        return self.plan.markup.call_start.text + "".join(self._call_pieces) + closing

    def _accept(self, calls: list[pb.ToolCall]) -> None:
        for call in calls:
            self._text.discard()
            self._text.drops_leading = self._ends_with_call = True
            if not self.is_complete:
                call.id, call.index = call.id or new_call_id(), len(self.calls)
                self.calls.append(call)

    def _drop_drafts(self) -> None:
        if self._drafts:
            self.reasoning.write("".join(self._drafts_markup))
            self._drafts, self._drafts_markup = [], []


def _first_possible_start(text: str, delimiters: list[str]) -> int:
    """The first place where a delimiter is, or may be once more text has come; else the end."""
    for start in range(len(text) if delimiters else 0):
        if any(each.startswith(text[start : start + len(each)]) for each in delimiters):
            return start
    return len(text)
