"""The routes of OpenAI's API."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from triptych.errors import NotFound
from triptych_gateway.api.body_reader import BodyReader
from triptych_gateway.api.openai.chat_request import read_chat_request
from triptych_gateway.api.openai.chat_response import ChatResponse
from triptych_gateway.api.openai.responses.recent_items import RecentItems
from triptych_gateway.api.openai.responses.reply import ResponsesReply
from triptych_gateway.api.openai.responses.request import read_responses_request
from triptych_gateway.gateway import Gateway

CHAT_COMPLETIONS = "/v1/chat/completions"
RESPONSES = "/v1/responses"


def openai_routes(gateway: Gateway, bodies: BodyReader) -> APIRouter:
    routes = APIRouter()
    started = int(time.time())
    recent = RecentItems()

    @routes.post(CHAT_COMPLETIONS)
    async def chat_completions(request: Request) -> Response:
        chat, generation = await bodies.read_generation(request, read_chat_request)
        model_name = chat.model or gateway.model_names[0]
        return ChatResponse(chat, model_name, gateway.generate(generation))

    @routes.post(RESPONSES)
    async def responses(request: Request) -> Response:
        options, generation = await bodies.read_generation(
            request, partial(read_responses_request, recent)
        )
        model_name = options.model or gateway.model_names[0]
        return ResponsesReply(options, model_name, gateway.generate(generation), recent)

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in gateway.model_names]}

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name not in gateway.model_names:
            raise NotFound(f"model {name[:200]!r} is not served")
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "triptych",
            "max_model_len": gateway.fleet.context_tokens(),
        }

    return routes
