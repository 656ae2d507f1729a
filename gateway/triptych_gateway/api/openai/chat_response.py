"""Sends an answer as an OpenAI chat completion, whole or as server-sent events."""

import json
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from starlette.types import ASGIApp

from triptych import v1 as pb
from triptych_gateway.api.answer_response import AnswerResponse, timings_json
from triptych_gateway.api.openai import chat_json
from triptych_gateway.api.openai.chat_request import ChatRequest
from triptych_gateway.api.openai.errors import error_event, error_response
from triptych_gateway.api.openai.whole_completion import WholeCompletion

TEXT_EVENT = (
    '"choices": [{"index": %d, "logprobs": null, "finish_reason": null, '
    '"delta": {"content": %s}}]}\n\n'
)


class ChatResponse(AnswerResponse):
    """The HTTP response to a chat request."""

    last_event = "data: [DONE]\n\n"

    def __init__(
        self, chat: ChatRequest, model: str, answer: AsyncGenerator[pb.GenerateResponse]
    ) -> None:
        super().__init__(answer, bool(chat.stream), error_response)
        self._chat = chat
        self._heading: dict[str, Any] = {
            "id": f"chatcmpl-{self._answer_id}",
            "model": model,
            "created": int(time.time()),
        }
        self._opening = ""

    async def _gather(self, first: pb.GenerateResponse) -> ASGIApp:
        self._heading["system_fingerprint"] = first.system_fingerprint
        whole = WholeCompletion(self._heading, bool(self._chat.logprobs))
        whole.add(first)
        async for response in self._answer:
            whole.add(response)
        return lambda scope, receive, send: whole.send(send)

    def _opening_events(self, first: pb.GenerateResponse) -> str:
        self._heading |= {
            "system_fingerprint": first.system_fingerprint,
            "object": "chat.completion.chunk",
        }
        # Every event begins with the same fields, so their JSON is made once and left open.
        self._opening = f"data: {json.dumps(self._heading)[:-1]}, "
        return _as_events(self._opening, self._role_chunks())

    def _answer_events(self, response: pb.GenerateResponse) -> str:
        return self._events(self._opening, response)

    def _error_events(self, error: Exception) -> str:
        return error_event(error)

    def _events(self, opening: str, response: pb.GenerateResponse) -> str:
        """Nearly all events differ only in their text, so those are filled into a template."""
        if response.text and not self._has_more_than_text(response):
            return opening + TEXT_EVENT % (response.choice_index, json.dumps(response.text))
        return _as_events(opening, self._chunks(response))

    def _has_more_than_text(self, response: pb.GenerateResponse) -> bool:
        has_markup = response.reasoning or response.tool_call_deltas
        return bool(has_markup or response.finish_reason or self._chat.logprobs)

    def _role_chunks(self) -> Iterator[dict[str, Any]]:
        """OpenAI's SDK needs the choices opened in order, singly, and without logprobs."""
        delta = {"role": "assistant", "content": ""}
        for index in range(self._chat.n or 1):
            choice = {"index": index, "logprobs": None, "finish_reason": None, "delta": delta}
            yield {"choices": [choice]}

    def _chunks(self, response: pb.GenerateResponse) -> Iterator[dict[str, Any]]:
        is_last = response.HasField("usage")
        if response.text or self._has_more_than_text(response):
            choice = chat_json.streamed_choice(response, bool(self._chat.logprobs))
            timings = {"timings": timings_json(response)} if is_last else {}
            yield {"choices": [choice]} | timings
        if is_last and self._chat.wants_usage:
            yield {"choices": [], "usage": chat_json.usage(response)}


def _as_events(opening: str, chunks: Iterator[dict[str, Any]]) -> str:
    return "".join(f"{opening}{json.dumps(each)[1:]}\n\n" for each in chunks)
