"""`/tokenize` and `/detokenize`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from triptych.errors import NotFound
from triptych_gateway.api.body_reader import BodyReader
from triptych_gateway.api.openai.errors import error_response
from triptych_gateway.api.stoppable import ComputedResponse
from triptych_gateway.api.vllm.requests import DetokenizeBody, TokenizeBody, read_tokenize_request
from triptych_gateway.gateway import Gateway
from triptych_gateway.request.generation import GenerationRequest

TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"


def vllm_routes(gateway: Gateway, bodies: BodyReader) -> APIRouter:
    routes = APIRouter()
    tokenizer = gateway.raw_tokenizer

    def check_model(name: str | None) -> None:
        if name and name not in gateway.model_names:
            raise NotFound(f"model {name[:200]!r} is not served")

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

    @routes.post(TOKENIZE)
    async def tokenize(request: Request) -> Response:
        options, source = await bodies.read(request, read_tokenize_request)
        check_model(options.model)
        return ComputedResponse(partial(tokens_of, options, source), error_response)

    @routes.post(DETOKENIZE)
    async def detokenize(request: Request) -> dict[str, str]:
        options = await bodies.read(request, DetokenizeBody.read)
        check_model(options.model)
        return {"prompt": await tokenizer.decode(options.tokens)}

    return routes
