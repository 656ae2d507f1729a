"""Sends an answer as an OpenAI chat completion, whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from fastapi.responses import Response
from starlette.types import Message, Receive, Scope, Send

from triptych import v1 as pb
from triptych_gateway.api.openai import chat_json
from triptych_gateway.api.openai.chat_request import ChatRequest
from triptych_gateway.api.openai.errors import error_body, error_response
from triptych_gateway.api.openai.whole_completion import WholeCompletion

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
TEXT_EVENT = (
    '"choices": [{"index": %d, "logprobs": null, "finish_reason": null, '
    '"delta": {"content": %s}}]}\n\n'
)


class ChatResponse(Response):
    """The HTTP response to a chat request. A client that leaves stops the work at any point."""

    def __init__(
        self, chat: ChatRequest, model: str, answer: AsyncGenerator[pb.GenerateResponse]
    ) -> None:
        super().__init__()
        self._chat = chat
        self._answer = answer
        self._heading: dict[str, Any] = {"model": model, "created": int(time.time())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as group:
            responding = group.create_task(self._respond(scope, receive, send))
            # The body has been read, so the only message left is the disconnect.
            leaving = group.create_task(_wait_for(receive))
            responding.add_done_callback(lambda _: leaving.cancel())
            leaving.add_done_callback(lambda _: responding.cancel())

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._answer):
            try:
                # The status waits for the first token, so that most failures get their own.
                first = await anext(self._answer)
                self._heading["id"] = f"chatcmpl-{first.request_id}"
                whole = None if self._chat.stream else await self._gather(first)
            except Exception as error:
                await error_response(error)(scope, receive, send)
                return
            if whole:
                await whole.send(send)
            else:
                await self._stream(first, send)

    async def _gather(self, first: pb.GenerateResponse) -> WholeCompletion:
        whole = WholeCompletion(self._heading, bool(self._chat.logprobs))
        whole.add(first)
        async for response in self._answer:
            whole.add(response)
        return whole

    async def _stream(self, first: pb.GenerateResponse, send: Send) -> None:
        def message(events: str) -> Message:
            return {"type": "http.response.body", "body": events.encode(), "more_body": True}

        self._heading["object"] = "chat.completion.chunk"
        # Every event begins with the same fields, so their JSON is made once and left open.
        opening = f"data: {json.dumps(self._heading)[:-1]}, "
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        roles = _as_events(opening, self._role_chunks())
        await send(message(roles + self._events(opening, first)))
        try:
            async for response in self._answer:
                if events := self._events(opening, response):
                    await send(message(events))
        except Exception as error:
            _, body = error_body(error)
            await send(message(f"data: {json.dumps(body)}\n\n"))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _events(self, opening: str, response: pb.GenerateResponse) -> str:
        """Nearly all events differ only in their text, so those are filled into a template."""
        if response.text and not self._has_more_than_text(response):
            return opening + TEXT_EVENT % (response.choice_index, json.dumps(response.text))
        return _as_events(opening, self._chunks(response))

    def _has_more_than_text(self, response: pb.GenerateResponse) -> bool:
        has_markup = response.reasoning or response.tool_calls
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
            timings = {"timings": chat_json.timings(response)} if is_last else {}
            yield {"choices": [choice]} | timings
        if is_last and self._chat.wants_usage:
            yield {"choices": [], "usage": chat_json.usage(response)}


def _as_events(opening: str, chunks: Iterator[dict[str, Any]]) -> str:
    return "".join(f"{opening}{json.dumps(each)[1:]}\n\n" for each in chunks)


async def _wait_for(receive: Receive) -> None:
    await receive()
