"""The routes of Anthropic's API."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from triptych_gateway.api.anthropic.errors import error_response
from triptych_gateway.api.anthropic.reply import MessagesReply
from triptych_gateway.api.anthropic.request import MessagesRequest, read_messages_request
from triptych_gateway.api.body_reader import BodyReader
from triptych_gateway.api.openapi import STREAM, json_body
from triptych_gateway.api.stoppable import ComputedResponse
from triptych_gateway.gateway import Gateway

MESSAGES = "/v1/messages"


def anthropic_routes(gateway: Gateway, bodies: BodyReader) -> APIRouter:
    routes = APIRouter()

    @routes.post(MESSAGES, openapi_extra=json_body(MessagesRequest), responses=STREAM)
    async def messages(request: Request) -> Response:
        options, generation = await bodies.read(request, read_messages_request)
        model_name = options.model or gateway.models.default_name
        return MessagesReply(options, model_name, gateway.generate(generation))

    @routes.post(f"{MESSAGES}/count_tokens", openapi_extra=json_body(MessagesRequest))
    async def count_tokens(request: Request) -> Response:
        _, generation = await bodies.read(request, read_messages_request)

        async def count() -> dict[str, int]:
            return {"input_tokens": len(await gateway.tokenize(generation))}

        return ComputedResponse(count, error_response)

    return routes
