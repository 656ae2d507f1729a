"""Turns one call, in its model's syntax, into a name and JSON arguments as it is written."""

import json
import secrets
from collections.abc import Callable, Generator, Mapping
from typing import Any, NoReturn

import regex

from triptych import v1 as pb
from triptych_gateway.outputs.argument_types import ArgumentTypes, as_one_of

# Stand for the control token inside a call and for the call's end. No decoded text holds them.
INNER, END = "\ud800", "\ud801"
LONG_CALL_CHARACTERS = 100  # a shorter call waits for its end, so that a broken one can be text

NAME = r"([a-zA-Z0-9_.:-]{1,128})"
FIRST_CHARACTER = regex.compile(r"\s*(?P<unread>\S)")
JSON_OPENING = regex.compile(
    rf'\{{\s*"name"\s*:\s*"{NAME}"\s*,\s*"arguments"\s*:\s*(?P<unread>\{{)'
)
JSON_CLOSING = regex.compile(r"\s*\}")
JSON_MARK = regex.compile(r'["{}]')
STRING_MARK = regex.compile(r'"|\\.', regex.DOTALL)
NAME_FIRST_OPENING = regex.compile(rf"{NAME}\s*(?:\[CALL_ID\]\w*)?{INNER}\s*(?P<unread>\{{)")
BARE_OPENING = regex.compile(rf"call:{NAME}\s*(?P<unread>\{{)")
BARE_MARK = regex.compile(rf'["{INNER}{{}}\[\],]')
BEFORE_VALUE = regex.compile(rf'(?P<unread>["{INNER}{{}},])')
QUOTE = regex.compile(INNER)
XML_OPENING = regex.compile(rf"<function={NAME}>")
XML_TAG = regex.compile(
    r"\s*(?:<parameter=([^<>\n]{1,200})>\n?+(?P<unread>.)|</function>)", regex.S
)
# A value may hold such tags as text, and a model may leave its closing tag out.
XML_VALUE_END = regex.compile(
    rf"\n?</parameter>\s*(?P<unread><parameter=|</function>)"
    rf"|\n?(?P<unread></function>\s*{END})"
    r"|\n(?P<unread><parameter=(?P<next>[^<>\n]{1,200})>)"
)

Waiting = Generator[None, None, Any]  # yields whenever it needs more text


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class CallReader:
    """One call so far. Its arguments lack their last brace until the call proves whole."""

    def __init__(self, syntax: "pb.CallSyntax.ValueType", schemas: Mapping[str, Any]) -> None:
        self.id = new_call_id()
        self.name = ""
        self.pieces: list[str] = []  # of the arguments
        self.unread = ""
        self.is_in_string = False  # where even a delimiter is text
        self.is_whole = False
        self._characters = 0
        self._syntax = syntax
        self._schemas = schemas
        self._steps = self._read()

    @property
    def is_long(self) -> bool:
        return self._characters >= LONG_CALL_CHARACTERS

    def feed(self, text: str) -> None:
        self.unread += text
        try:
            next(self._steps, None)
        except ValueError:  # the steps have now ended, short of a whole call
            self.is_in_string = False

    def close(self) -> pb.ToolCall | None:
        self.feed(END)
        if not self.is_whole or self.unread.replace(END, "").strip():
            return None
        arguments = "".join(self.pieces) + "}"
        try:
            json.loads(arguments, parse_constant=_refuse)
            return pb.ToolCall(id=self.id, name=self.name, arguments=arguments)
        except (ValueError, RecursionError):
            return None

    def _read(self) -> Waiting:
        """A model that has a syntax of its own may still write JSON, or be made to."""
        first = yield from self._take(FIRST_CHARACTER)
        if first["unread"] == "{" or self._syntax == pb.CALL_SYNTAX_UNSPECIFIED:
            self.name = (yield from self._take(JSON_OPENING))[1]
            yield from self._json_object()
            yield from self._take(JSON_CLOSING)
        else:
            opening, arguments = {
                pb.CALL_SYNTAX_XML: (XML_OPENING, self._xml_parameters),
                pb.CALL_SYNTAX_BARE_KEYS: (BARE_OPENING, self._bare_object),
                pb.CALL_SYNTAX_NAME_FIRST: (NAME_FIRST_OPENING, self._json_object),
            }[self._syntax]
            self.name = (yield from self._take(opening))[1]
            yield from arguments()
        self.is_whole = True

    def _json_object(self) -> Waiting:
        depth = 0
        while True:
            mark = (yield from self._until(JSON_MARK, self._write))[0]
            depth += {"{": 1, "}": -1}.get(mark, 0)
            if not depth:
                return
            self._write(mark)
            if mark == '"':
                yield from self._json_string()

    def _json_string(self) -> Waiting:
        self.is_in_string = True
        while self.is_in_string:
            mark = (yield from self._until(STRING_MARK, self._write))[0]
            self._write(mark)
            self.is_in_string = mark != '"'

    def _bare_object(self) -> Waiting:
        brackets: list[str] = []
        while True:
            before: list[str] = []
            mark = (yield from self._until(BARE_MARK, before.append))[0]
            bare = "".join(before).strip()
            self._write(bare.replace("None", "null").replace(":", ": "))
            if mark in "{[":
                brackets.append(mark)
            elif mark in "}]" and brackets.pop() and not brackets:
                if mark == "]":
                    raise ValueError("the brackets do not match")
                return
            self._write({INNER: '"', ",": ", "}.get(mark, mark))
            if mark == '"':
                yield from self._json_string()
            elif mark == INNER:
                self.is_in_string = True
                yield from self._until(QUOTE, self._write_escaped)
                self.is_in_string = False
                self._write('"')
            elif mark in "{," and brackets[-1] == "{":
                yield from self._bare_key()

    def _bare_key(self) -> Waiting:
        """It may hold brackets and colons, so it ends at the last colon before its value."""
        before: list[str] = []
        yield from self._until(BEFORE_VALUE, before.append)
        key, colon, rest = "".join(before).rpartition(":")
        self.unread = rest + self.unread
        if colon:
            self._write(f"{_dump(key.strip())}: ")

    def _xml_parameters(self) -> Waiting:
        types = ArgumentTypes(self._schemas.get(self.name, {}))
        missing, separator = types.names(), ""
        self._write("{")
        while key := (yield from self._take(XML_TAG))[1]:
            missing.discard(key)
            self._write(f"{separator}{_dump(key)}: ")
            yield from self._xml_value(types.of(key), missing)
            separator = ", "

    def _xml_value(self, types: set[str], missing: set[str]) -> Waiting:
        """A string is written as it comes. Anything else waits, since its type depends on it."""
        held: list[str] = []
        is_string = False
        may_stream = "string" in types and types <= {"string", "boolean", "null"}

        def write(text: str) -> None:
            nonlocal is_string
            held.append(text)
            if may_stream and not is_string and len("".join(held).strip()) > len("false"):
                is_string = True
                self._write('"')
            if is_string:
                self._write_escaped("".join(held))
                held.clear()

        while (end := (yield from self._until(XML_VALUE_END, write)))["next"]:
            if end["next"] in missing:
                break
            write("\n")  # the tag names no parameter that could come now
        self._write('"' if is_string else _dump(as_one_of("".join(held), types)))

    def _take(self, pattern: regex.Pattern[str]) -> Waiting:
        """Read what must come next."""
        while (match := pattern.match(self.unread, partial=True)) and match.partial:
            yield
        if not match:
            raise ValueError("the call is not in its syntax")
        return self._passed(match)

    def _until(self, pattern: regex.Pattern[str], write: Callable[[str], object]) -> Waiting:
        """Give `write` all that comes before the pattern, as soon as it cannot be part of that."""
        while True:
            match = pattern.search(self.unread, partial=True)
            start = match.start() if match else len(self.unread)
            if start:
                write(self.unread[:start])
            if match and not match.partial:
                return self._passed(match)
            self.unread = self.unread[start:]
            yield

    def _passed(self, match: regex.Match[str]) -> regex.Match[str]:
        """Move past a match, or up to its group `unread`."""
        stops_early = match.groupdict().get("unread")
        self.unread = self.unread[match.start("unread") if stops_early else match.end() :]
        return match

    def _write(self, text: str) -> None:
        if INNER in text or END in text:
            raise ValueError("the call ends too soon, or has a control token out of place")
        self.pieces.append(text)
        self._characters += len(text)

    def _write_escaped(self, text: str) -> None:
        self._write(_dump(text)[1:-1])


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
