"""Sends an answer as an OpenAI chat completion, whole or as server-sent events."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from triptych import v1 as pb
from triptych_gateway.http import chat_json
from triptych_gateway.http.chat_request import ChatRequest
from triptych_gateway.http.errors import error_body, error_response

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ChatResponse(Response):
    """Stops the work as soon as the client leaves, also before the first token."""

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
                whole = None if self._chat.stream else JSONResponse(await self._whole(first))
            except Exception as error:
                whole = error_response(error)
            if whole:
                await whole(scope, receive, send)
            else:
                await self._stream(first, send)

    async def _whole(self, first: pb.GenerateResponse) -> dict[str, Any]:
        last, choices = first, defaultdict(list, {first.choice_index: [first]})
        async for last in self._answer:
            choices[last.choice_index].append(last)
        return self._heading | {
            "object": "chat.completion",
            "choices": [self._whole_choice(choices[index]) for index in sorted(choices)],
            "usage": chat_json.usage(last),
            "timings": chat_json.timings(last),
        }

    def _whole_choice(self, responses: list[pb.GenerateResponse]) -> dict[str, Any]:
        message = {"role": "assistant", "content": "".join(each.text for each in responses)}
        return chat_json.choice(responses, bool(self._chat.logprobs)) | {"message": message}

    async def _stream(self, first: pb.GenerateResponse, send: Send) -> None:
        async def event(data: object) -> None:
            body = f"data: {json.dumps(data)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        for chunk in self._chunks(first):
            await event(chunk)
        try:
            async for response in self._answer:
                for chunk in self._chunks(response):
                    await event(chunk)
        except Exception as error:
            await event(error_body(error)[1])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _chunks(self, response: pb.GenerateResponse) -> Iterator[dict[str, Any]]:
        heading = self._heading | {"object": "chat.completion.chunk"}
        delta = {"content": response.text} if response.text else {}
        if response.tokens and response.tokens[0].index == 0:
            # In a chunk of its own: OpenAI's SDK would count a first chunk's logprobs twice.
            opening = {"delta": {"role": "assistant", "content": ""}}
            yield heading | {"choices": [chat_json.choice([response], False) | opening]}
        is_last = response.HasField("usage")
        if delta or response.finish_reason or self._chat.logprobs:
            choice = chat_json.choice([response], bool(self._chat.logprobs)) | {"delta": delta}
            timings = {"timings": chat_json.timings(response)} if is_last else {}
            yield heading | {"choices": [choice]} | timings
        if is_last and self._chat.wants_usage:
            yield heading | {"choices": [], "usage": chat_json.usage(response)}


async def _wait_for(receive: Receive) -> None:
    await receive()
