"""An answer as a list of blocks, which is how the Responses and Messages APIs both give it."""

import json
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field
from io import StringIO
from typing import Any, Literal

from fastapi.responses import Response
from starlette.types import ASGIApp

from triptych import v1 as pb
from triptych_gateway.api.answer_response import AnswerResponse
from triptych_gateway.api.stoppable import ErrorResponder

Event = dict[str, Any]  # its `type` is also the name of the server-sent event
BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class AnswerBlock:
    """A stretch of reasoning, a stretch of text, or one call, whose text is its arguments."""

    kind: BlockKind
    index: int
    call: pb.ToolCall = field(default_factory=pb.ToolCall)
    written: StringIO = field(default_factory=StringIO)
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return self.written.getvalue()


class BlockResponse(AnswerResponse):
    """A response that opens, extends and closes one block at a time.

    The whole answer is made from the same blocks as the stream, so the two cannot differ.
    """

    def __init__(
        self,
        answer: AsyncGenerator[pb.GenerateResponse],
        is_streamed: bool,
        error_response: ErrorResponder,
    ) -> None:
        super().__init__(answer, is_streamed, error_response)
        self._system_fingerprint = ""
        self._blocks: list[AnswerBlock] = []
        self._open: AnswerBlock | None = None

    @abstractmethod
    def _whole_json(self, last: pb.GenerateResponse) -> str:
        """The finished answer, for a client that does not stream."""

    @abstractmethod
    def _started(self) -> Iterable[Event]: ...

    @abstractmethod
    def _block_opened(self, block: AnswerBlock) -> Iterable[Event]: ...

    @abstractmethod
    def _block_extended(self, block: AnswerBlock, text: str) -> Iterable[Event]: ...

    @abstractmethod
    def _block_closed(self, block: AnswerBlock) -> Iterable[Event]: ...

    @abstractmethod
    def _finished(self, last: pb.GenerateResponse) -> Iterable[Event]: ...

    @abstractmethod
    def _failed(self, error: Exception) -> Iterable[Event]: ...

    async def _gather(self, first: pb.GenerateResponse) -> ASGIApp:
        self._system_fingerprint = first.system_fingerprint
        last = first
        list(self._add(first))
        async for last in self._answer:
            list(self._add(last))
        return Response(self._whole_json(last), media_type="application/json")

    def _opening_events(self, first: pb.GenerateResponse) -> str:
        self._system_fingerprint = first.system_fingerprint
        return self._write(self._started())

    def _answer_events(self, response: pb.GenerateResponse) -> str:
        events = self._write(self._add(response))
        return events + self._write(self._finished(response)) if response.finish_reason else events

    def _error_events(self, error: Exception) -> str:
        if self._open:
            self._open.is_cut_off = True
        return self._write(self._failed(error))

    def _write(self, events: Iterable[Event]) -> str:
        return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)

    def _add(self, response: pb.GenerateResponse) -> Iterator[Event]:
        """Adds to the blocks, and yields the events that tell of it."""
        pieces = list(response.tool_call_deltas if self._is_streamed else response.tool_calls)
        whole = {call.index for call in response.tool_calls}
        if pieces and not pieces[0].name:  # the open call comes before any new text
            yield from self._extend_call(pieces.pop(0), whole)
        if response.reasoning:
            yield from self._extend("reasoning", response.reasoning)
        if response.text:
            yield from self._extend("text", response.text)
        for piece in pieces:
            yield from self._extend_call(piece, whole)
        if response.finish_reason:
            if self._open:
                self._open.is_cut_off = response.finish_reason == pb.FINISH_REASON_LENGTH
            yield from self._close()

    def _extend_call(self, piece: pb.ToolCall, whole: set[int]) -> Iterator[Event]:
        yield from self._extend("call", piece.arguments, piece)
        self._blocks[-1].is_cut_off = piece.index not in whole
        if piece.index in whole:
            yield from self._close()

    def _extend(
        self, kind: BlockKind, text: str, call: pb.ToolCall | None = None
    ) -> Iterator[Event]:
        if not self._open or self._open.kind != kind:
            yield from self._close()
            self._open = AnswerBlock(kind, len(self._blocks), call or pb.ToolCall())
            self._blocks.append(self._open)
            yield from self._block_opened(self._open)
        self._open.written.write(text)
        yield from self._block_extended(self._open, text)

    def _close(self) -> Iterator[Event]:
        if block := self._open:
            self._open = None
            yield from self._block_closed(block)
