"""Sends an answer as an OpenAI chat completion, whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from triptych import v1 as pb
from triptych.names import finish_name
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
        self._heading = {"model": model, "created": int(time.time())}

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
        responses = [first, *[response async for response in self._answer]]
        message = {"role": "assistant", "content": "".join(each.text for each in responses)}
        return self._heading | {
            "object": "chat.completion",
            "choices": [_choice(responses[-1]) | {"message": message}],
            "usage": _usage(responses[-1].usage),
        }

    async def _stream(self, first: pb.GenerateResponse, send: Send) -> None:
        async def event(data: object) -> None:
            body = f"data: {json.dumps(data)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        heading = self._heading | {"object": "chat.completion.chunk"}
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        opening = {"role": "assistant", "content": first.text}
        await event(heading | {"choices": [_choice(first) | {"delta": opening}]})
        try:
            async for response in self._answer:
                if response.text or response.finish_reason:
                    delta = {"content": response.text} if response.text else {}
                    await event(heading | {"choices": [_choice(response) | {"delta": delta}]})
                if response.finish_reason and self._chat.wants_usage:
                    await event(heading | {"choices": [], "usage": _usage(response.usage)})
        except Exception as error:
            await event(error_body(error)[1])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _wait_for(receive: Receive) -> None:
    await receive()


def _choice(response: pb.GenerateResponse) -> dict[str, Any]:
    reason = finish_name(response.finish_reason) if response.finish_reason else None
    return {"index": response.choice_index, "logprobs": None, "finish_reason": reason}


def _usage(usage: pb.Usage) -> dict[str, int]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
