"""Gathers the answers into one chat completion, for a client that does not stream."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

from starlette.types import Send

from triptych import v1 as pb
from triptych.protocol.names import finish_name
from triptych_gateway.api.answer_response import timings_json
from triptych_gateway.api.openai import chat_json
from triptych_gateway.api.stoppable import dump_json

CHUNK_BYTES = 2**20


@dataclass
class _GatheredChoice:
    """One answer so far."""

    text: StringIO = field(default_factory=StringIO)
    logprobs: bytearray = field(default_factory=bytearray)  # the items of a JSON array
    finish_reason: str = ""
    confidence: dict[str, Any] = field(default_factory=dict)
    reasoning: StringIO = field(default_factory=StringIO)
    calls: list[pb.ToolCall] = field(default_factory=list)

    def message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.text.getvalue()}
        if self.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = list(map(chat_json.tool_call, self.calls))
        return message | chat_json.reasoning_fields(self.reasoning.getvalue())


class WholeCompletion:
    """A completion whose JSON is written as its tokens arrive, and sent in chunks.

    With logprobs it can come to hundreds of megabytes. To write that at the end, in one go, would
    hold up every other request for seconds.
    """

    def __init__(self, heading: dict[str, Any], with_logprobs: bool) -> None:
        self._heading = heading | {"object": "chat.completion"}
        self._with_logprobs = with_logprobs
        self._choices: defaultdict[int, _GatheredChoice] = defaultdict(_GatheredChoice)
        self._last = pb.GenerateResponse()

    def add(self, response: pb.GenerateResponse) -> None:
        self._last = response
        choice = self._choices[response.choice_index]
        choice.text.write(response.text)
        choice.reasoning.write(response.reasoning)
        choice.calls += response.tool_calls
        if response.finish_reason:
            choice.finish_reason = finish_name(response.finish_reason)
            choice.confidence = chat_json.confidence_field(response)
        if self._with_logprobs:
            for token in response.tokens:
                separator = b"," if choice.logprobs else b""
                choice.logprobs += separator + dump_json(chat_json.token_logprobs(token))

    async def send(self, send: Send) -> None:
        pieces = list(self._pieces())
        length = sum(map(len, pieces))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if length <= CHUNK_BYTES:
            await send({"type": "http.response.body", "body": b"".join(pieces)})
            return
        for piece in pieces:
            for start in range(0, len(piece), CHUNK_BYTES):
                chunk = bytes(piece[start : start + CHUNK_BYTES])
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await asyncio.sleep(0)  # `send` lets others run only when the socket is full
        await send({"type": "http.response.body", "body": b""})

    def _pieces(self) -> Iterator[bytes | bytearray]:
        """The completion's JSON, in pieces to be joined."""
        yield _open_object(self._heading) + b'"choices":['
        for index, choice in sorted(self._choices.items()):
            message = choice.message()
            fields = {"index": index, "finish_reason": choice.finish_reason, "message": message}
            yield (b"," if index else b"") + _open_object(fields | choice.confidence)
            if self._with_logprobs:
                yield from (b'"logprobs":{"content":[', choice.logprobs, b"]}}")
            else:
                yield b'"logprobs":null}'
        usage, timings = dump_json(chat_json.usage(self._last)), dump_json(timings_json(self._last))
        yield b'],"usage":%b,"timings":%b}' % (usage, timings)


def _open_object(fields: dict[str, Any]) -> bytes:
    """A JSON object's beginning, to which more fields can be added."""
    return dump_json(fields).removesuffix(b"}") + b","
