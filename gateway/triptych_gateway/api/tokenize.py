"""vLLM's `/tokenize` and `/detokenize`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import Field

from triptych.errors import InvalidRequest
from triptych.settings import Limits
from triptych_gateway.api.body_reader import BodyReader
from triptych_gateway.api.json_body import JsonObject
from triptych_gateway.api.openai.chat_request import ChatRequest, read_chat_request
from triptych_gateway.api.openai.errors import error_response
from triptych_gateway.api.openai.sampling_fields import TokenId
from triptych_gateway.api.openapi import json_body
from triptych_gateway.api.stoppable import ComputedResponse
from triptych_gateway.gateway import Gateway
from triptych_gateway.request.generation import GenerationRequest


class TokenizeBody(JsonObject):
    """A text to tokenise. With `messages` in its place, the body is a chat request too."""

    model: str | None = None
    prompt: str | None = None
    messages: list[object] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(JsonObject):
    """Tokens to turn into text."""

    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)


def read_tokenize_request(
    body: bytes, limits: Limits
) -> tuple[TokenizeBody, str | GenerationRequest]:
    options = TokenizeBody.read(body, limits)
    if (options.prompt is None) == (options.messages is None):
        raise InvalidRequest("give either `prompt` or `messages`")
    if options.prompt is not None:
        return options, options.prompt
    options.messages = None  # or the images would be in memory twice
    _, generation = read_chat_request(body, limits)
    return options, generation


def vllm_routes(gateway: Gateway, bodies: BodyReader) -> APIRouter:
    routes = APIRouter()
    tokenizer = gateway.raw_tokenizer

    async def tokens_of(options: TokenizeBody, source: str | GenerationRequest) -> dict[str, Any]:
        token_ids: Sequence[int]
        if isinstance(source, str):
            with gateway.queues.memory.reserve() as memory:
                memory.add(len(source))  # while it waits for its turn
                token_ids = await tokenizer.encode(source, options.add_special_tokens is not False)
        else:
            token_ids = await gateway.tokenize(source)
        return {
            "count": len(token_ids),
            "max_model_len": gateway.fleet.context_tokens(),
            "tokens": list(token_ids),
            "token_strs": await tokenizer.names(token_ids) if options.return_token_strs else None,
        }

    @routes.post("/tokenize", openapi_extra=json_body(TokenizeBody, ChatRequest))
    async def tokenize(request: Request) -> Response:
        options, source = await bodies.read(request, read_tokenize_request)
        await gateway.models.choose(options.model)
        return ComputedResponse(partial(tokens_of, options, source), error_response)

    @routes.post("/detokenize", openapi_extra=json_body(DetokenizeBody))
    async def detokenize(request: Request) -> dict[str, str]:
        options = await bodies.read(request, DetokenizeBody.read)
        await gateway.models.choose(options.model)
        return {"prompt": await tokenizer.decode(options.tokens)}

    return routes
