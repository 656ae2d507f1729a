"""The routes of OpenAI's API."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from triptych import v1 as pb
from triptych.errors import NotFound
from triptych_gateway.api.body_reader import BodyReader
from triptych_gateway.api.openai.chat_request import ChatRequest, read_chat_request
from triptych_gateway.api.openai.chat_response import ChatResponse
from triptych_gateway.api.openai.completion_request import (
    CompletionRequest,
    read_completion_request,
)
from triptych_gateway.api.openai.completion_response import CompletionResponse
from triptych_gateway.api.openai.errors import error_response
from triptych_gateway.api.openai.responses.recent_items import RecentItems
from triptych_gateway.api.openai.responses.reply import ResponsesReply
from triptych_gateway.api.openai.responses.request import ResponsesRequest, read_responses_request
from triptych_gateway.api.openapi import STREAM, json_body
from triptych_gateway.api.stoppable import ComputedResponse
from triptych_gateway.gateway import Gateway


def openai_routes(gateway: Gateway, bodies: BodyReader) -> APIRouter:
    routes = APIRouter()
    started = int(time.time())
    recent = RecentItems()

    @routes.post("/v1/chat/completions", openapi_extra=json_body(ChatRequest), responses=STREAM)
    async def chat_completions(request: Request) -> Response:
        chat, generation = await bodies.read(request, read_chat_request)
        model_name = chat.model or gateway.models.default_name
        return ChatResponse(chat, model_name, gateway.generate(generation))

    @routes.post("/v1/completions", openapi_extra=json_body(CompletionRequest), responses=STREAM)
    async def completions(request: Request) -> Response:
        options, generations = await bodies.read(request, read_completion_request)
        model_name = options.model or gateway.models.default_name
        answers = gateway.generate(*generations)
        return CompletionResponse(options, model_name, answers, gateway.detokenizer.bytes_of)

    @routes.post("/v1/responses", openapi_extra=json_body(ResponsesRequest), responses=STREAM)
    async def responses(request: Request) -> Response:
        options, generation = await bodies.read(request, partial(read_responses_request, recent))
        model_name = options.model or gateway.models.default_name
        return ResponsesReply(options, model_name, gateway.generate(generation), recent)

    @routes.post("/v1/responses/input_tokens", openapi_extra=json_body(ResponsesRequest))
    async def input_tokens(request: Request) -> Response:
        _, generation = await bodies.read(request, partial(read_responses_request, recent))

        async def count() -> dict[str, Any]:
            tokens = await gateway.tokenize(generation)
            return {"object": "response.input_tokens", "input_tokens": len(tokens)}

        return ComputedResponse(count, error_response)

    def described(model: pb.Adapter) -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": started,
            "owned_by": "triptych",
            "max_model_len": gateway.fleet.context_tokens(),
        } | ({"parent": gateway.models.base_names[0]} if model.digest else {})

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(described, await gateway.models.listing()))}

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        for each in await gateway.models.listing():
            if each.name == name:
                return described(each)
        raise NotFound(f"model {name[:200]!r} is not served")

    return routes
