"""Sends an answer as Anthropic's `message`, whole or as that API's events."""

import json
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from triptych import v1 as pb
from triptych.json_text import LongFloat
from triptych_gateway.api.answer_response import timings_json
from triptych_gateway.api.anthropic.errors import error_body, error_response
from triptych_gateway.api.anthropic.request import MessagesRequest
from triptych_gateway.api.anthropic.signatures import signature_for
from triptych_gateway.api.blocks import AnswerBlock, BlockResponse, Event
from triptych_gateway.api.openai.output_format import as_written

STOP_REASONS = {
    pb.FINISH_REASON_STOP: "end_turn",
    pb.FINISH_REASON_LENGTH: "max_tokens",
    pb.FINISH_REASON_TOOL_CALLS: "tool_use",
}


class MessagesReply(BlockResponse):
    """The HTTP response to `/v1/messages`. Each block of the answer is one content block."""

    keep_alive_event = 'event: ping\ndata: {"type": "ping"}\n\n'

    def __init__(
        self, options: MessagesRequest, model: str, answer: AsyncGenerator[pb.GenerateResponse]
    ) -> None:
        super().__init__(answer, bool(options.stream), error_response)
        self._model = model
        self._hides_thinking = options.hides_thinking

    def _whole_json(self, last: pb.GenerateResponse) -> str:
        content = [self._whole_block(block) for block in self._blocks]
        timings = {"timings": timings_json(last)}
        return as_written(self._message(content, last.usage) | _ending(last) | timings)

    def _started(self) -> Iterator[Event]:
        # The counts come with the answer's end, and `message_delta` replaces these.
        yield {"type": "message_start", "message": self._message([], pb.Usage())}

    def _block_opened(self, block: AnswerBlock) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _empty(block)}

    def _block_extended(self, block: AnswerBlock, text: str) -> Iterator[Event]:
        if block.kind == "text":
            yield _delta(block, type="text_delta", text=text)
        elif block.kind == "call":
            yield _delta(block, type="input_json_delta", partial_json=text)
        elif not self._hides_thinking:
            yield _delta(block, type="thinking_delta", thinking=text)

    def _block_closed(self, block: AnswerBlock) -> Iterator[Event]:
        if block.kind == "reasoning":
            yield _delta(block, type="signature_delta", signature=self._signature(block))
        if not (block.kind == "call" and block.is_cut_off):  # an agent runs a call on this event
            yield {"type": "content_block_stop", "index": block.index}

    def _finished(self, last: pb.GenerateResponse) -> Iterator[Event]:
        yield {
            "type": "message_delta",
            "delta": _ending(last),
            "usage": _usage(last.usage),
            "timings": timings_json(last),
        }
        yield {"type": "message_stop"}

    def _failed(self, error: Exception) -> Iterator[Event]:
        _, body = error_body(error)
        yield body

    def _message(self, content: list[dict[str, Any]], usage: pb.Usage) -> dict[str, Any]:
        return {
            "id": f"msg_{self._answer_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "system_fingerprint": self._system_fingerprint,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _whole_block(self, block: AnswerBlock) -> dict[str, Any]:
        if block.kind == "text":
            return _empty(block) | {"text": block.text}
        if block.kind == "call":
            return _empty(block) | {"input": json.loads(block.text, parse_float=_with_every_digit)}
        shown = "" if self._hides_thinking else block.text
        return _empty(block) | {"thinking": shown, "signature": self._signature(block)}

    def _signature(self, block: AnswerBlock) -> str:
        return signature_for(block.text if self._hides_thinking else "")


def _empty(block: AnswerBlock) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": ""}
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": {}}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _delta(block: AnswerBlock, **delta: str) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _ending(last: pb.GenerateResponse) -> dict[str, str | None]:
    if last.stop_string and last.finish_reason == pb.FINISH_REASON_STOP:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    return {"stop_reason": STOP_REASONS[last.finish_reason], "stop_sequence": None}


def _usage(usage: pb.Usage) -> dict[str, Any]:
    """In this API the three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _with_every_digit(text: str) -> float:
    number = LongFloat(text)
    number.text = text
    return number
