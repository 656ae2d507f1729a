"""Sends an answer's calls in order: their arguments as they come, and each whole once it passes."""

import asyncio
from collections.abc import Mapping

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych_gateway.outputs.answer_parser import AnswerParser
from triptych_gateway.outputs.schema_check import SchemaCheck


class CallStream:
    """The calls that a parser has found, as far as the client has been sent them."""

    def __init__(self, parser: AnswerParser, checks: Mapping[str, SchemaCheck]) -> None:
        self._parser = parser
        self._checks = checks
        self._checking: dict[int, asyncio.Task[InvalidRequest | None]] = {}  # by the call's index
        self._sent = 0
        self._begun_id = ""  # of the call that is partly sent
        self._pieces_sent = self._characters_sent = 0

    def add_to(self, response: pb.GenerateResponse) -> None:
        """A call waits for the check of the one before, since clients take one at a time."""
        for call in self._parser.calls[self._sent :]:
            if (checking := self._check(call)) and (not checking.done() or checking.result()):
                return
            sent = self._characters_sent if call.id == self._begun_id else 0
            self._add_delta(response, call.id, call.name, call.arguments[sent:])
            response.tool_calls.append(call)
            self._sent += 1
        if reader := self._parser.long_call:
            first = self._pieces_sent if reader.id == self._begun_id else 0
            if text := "".join(reader.pieces[first:]):
                self._add_delta(response, reader.id, reader.name, text)
                self._pieces_sent = len(reader.pieces)

    async def verify(self) -> None:
        """Wait for every check, and raise if a call breaks its schema."""
        for call in self._parser.calls[self._sent :]:
            # Shielded, since an attempt that is cancelled leaves the answer to the next.
            if (checking := self._check(call)) and (error := await asyncio.shield(checking)):
                raise error

    def _add_delta(self, response: pb.GenerateResponse, call_id: str, name: str, text: str) -> None:
        delta = response.tool_call_deltas.add(index=self._sent, arguments=text)
        if call_id != self._begun_id:
            delta.id, delta.name = call_id, name
            self._begun_id, self._characters_sent = call_id, 0
        self._characters_sent += len(text)

    def _check(self, call: pb.ToolCall) -> asyncio.Task[InvalidRequest | None] | None:
        if call.name in self._checks and call.index not in self._checking:
            self._checking[call.index] = asyncio.create_task(self._error_of(call))
        return self._checking.get(call.index)

    async def _error_of(self, call: pb.ToolCall) -> InvalidRequest | None:
        try:
            await self._checks[call.name].check(call.arguments)
        except InvalidRequest as error:
            return error
        return None
