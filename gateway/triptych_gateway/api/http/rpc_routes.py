"""`GatewayService` over plain HTTP, so that our client and commands pass through any proxy.

The body is the request's protobuf. Each event of the reply is a response's, in base64.
"""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from triptych.errors import NotFound
from triptych.rpc.message_limits import parse_message
from triptych.settings import Limits
from triptych.v1.gateway_pb2 import DESCRIPTOR
from triptych_gateway.api.answer_response import EventResponse
from triptych_gateway.api.body_reader import BodyReader, as_it_is
from triptych_gateway.api.grpc_service import GatewayService
from triptych_gateway.api.openai.errors import error_event, error_response

METHODS = DESCRIPTOR.services_by_name["GatewayService"].methods_by_name


class RpcResponse(EventResponse[Message]):
    """A call's responses. A proxy may hide a broken connection, so the end is marked."""

    last_event = "data: [DONE]\n\n"

    def _answer_events(self, response: Message) -> str:
        return f"data: {base64.b64encode(response.SerializeToString()).decode()}\n\n"

    def _error_events(self, error: Exception) -> str:
        return error_event(error)


def rpc_routes(service: GatewayService, bodies: BodyReader, limits: Limits) -> APIRouter:
    routes = APIRouter()

    async def respond(method: MethodDescriptor, request: Any) -> AsyncGenerator[Message]:
        result = getattr(service, method.name)(request, None)
        if not method.server_streaming:
            yield await result
            return
        async with aclosing(result):
            async for response in result:
                yield response

    @routes.post("/rpc/{name}", include_in_schema=False)
    async def call(name: str, request: Request) -> Response:
        if not (method := METHODS.get(name)):
            raise NotFound("GatewayService has no such call")
        body = await bodies.read(request, as_it_is)
        message = await parse_message(body, method.input_type, limits.max_json_items)
        return RpcResponse(respond(method, message), error_response)

    return routes
