"""Sends an answer as a `response` object, whole or as that API's events."""

import itertools
import json
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any

from triptych import v1 as pb
from triptych_gateway.api.answer_response import timings_json
from triptych_gateway.api.blocks import AnswerBlock, BlockResponse, Event
from triptych_gateway.api.openai.errors import error_body, error_response
from triptych_gateway.api.openai.responses.recent_items import RecentItems
from triptych_gateway.api.openai.responses.request import ResponsesRequest
from triptych_gateway.api.openai.responses.tools import namespaced_names

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # from a fixed list


class ResponsesReply(BlockResponse):
    """The HTTP response to `/v1/responses`. Each block of the answer is one output item."""

    def __init__(
        self,
        options: ResponsesRequest,
        model: str,
        answer: AsyncGenerator[pb.GenerateResponse],
        recent: RecentItems,
    ) -> None:
        super().__init__(answer, bool(options.stream), error_response)
        self._heading = options.echo() | {"model": model, "created_at": int(time.time())}
        self._namespaced = namespaced_names(options.tools or [])
        self._sequence_numbers = itertools.count()
        self._recent = None if options.store is False else recent
        self._items_key = secrets.token_hex(16)  # not the request's id, which is in the logs

    def _whole_json(self, last: pb.GenerateResponse) -> str:
        return json.dumps(self._finished_response(last))

    def _write(self, events: Iterable[Event]) -> str:
        numbers = self._sequence_numbers
        return super()._write(event | {"sequence_number": next(numbers)} for event in events)

    def _started(self) -> Iterator[Event]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress")}

    def _block_opened(self, block: AnswerBlock) -> Iterator[Event]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event("response.content_part.added", block, part=_part(block))

    def _block_extended(self, block: AnswerBlock, text: str) -> Iterator[Event]:
        yield self._text_event("delta", block, delta=text)

    def _block_closed(self, block: AnswerBlock) -> Iterator[Event]:
        if block.kind == "call" and not block.is_cut_off:
            yield self._text_event("done", block, arguments=block.text, **self._names(block))
        elif block.kind != "call":
            yield self._text_event("done", block, text=block.text)
            yield self._event("response.content_part.done", block, part=_part(block))
        item = self._item(block)
        if self._recent:
            self._recent.keep(item)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _finished(self, last: pb.GenerateResponse) -> Iterator[Event]:
        response = self._finished_response(last)
        yield {"type": f"response.{response['status']}", "response": response}

    def _failed(self, error: Exception) -> Iterator[Event]:
        status, body = error_body(error)
        # The event's fields are documented as flat, but OpenAI's SDK raises only on a nested error.
        yield body["error"] | body | {"type": "error"}
        code = FAILURE_CODES.get(status, "server_error")
        failure = {"error": {"code": code, "message": body["error"]["message"]}}
        yield {"type": "response.failed", "response": self._response("failed") | failure}

    def _event(self, kind: str, block: AnswerBlock, **fields: object) -> Event:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return {"type": kind} | place | fields

    def _text_event(self, stage: str, block: AnswerBlock, **fields: object) -> Event:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{TEXT_EVENTS[block.kind]}.{stage}", block, **fields)

    def _finished_response(self, last: pb.GenerateResponse) -> dict[str, Any]:
        response = self._response("completed") | {"usage": _usage(last.usage)}
        response["timings"] = timings_json(last)
        if last.finish_reason == pb.FINISH_REASON_LENGTH:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def _response(self, status: str) -> dict[str, Any]:
        return self._heading | {
            "id": f"resp_{self._answer_id}",
            "object": "response",
            "system_fingerprint": self._system_fingerprint,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "output": [self._item(block) for block in self._blocks],
            "usage": None,
        }

    def _item(self, block: AnswerBlock) -> dict[str, Any]:
        status = "incomplete" if block.is_cut_off else "completed"
        item: dict[str, Any] = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        call = {"call_id": block.call.id, "arguments": block.text}
        return item | {"type": "function_call"} | self._names(block) | call

    def _names(self, block: AnswerBlock) -> dict[str, str]:
        return self._namespaced.get(block.call.name, {"name": block.call.name})

    def _item_id(self, block: AnswerBlock) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._items_key}_{block.index}"


def _part(block: AnswerBlock) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: pb.Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
