"""vLLM's routes for loading and unloading adapters at run time."""

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from triptych_gateway.api.body_reader import BodyReader
from triptych_gateway.api.json_body import JsonObject
from triptych_gateway.api.openapi import json_body
from triptych_gateway.gateway import Gateway


class UnloadAdapterBody(JsonObject):
    """An adapter to stop serving."""

    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    """An adapter to serve, from a folder within `--allowed-lora-path`."""

    lora_path: str
    load_inplace: bool = False


def adapter_routes(gateway: Gateway, bodies: BodyReader) -> APIRouter:
    routes = APIRouter(default_response_class=PlainTextResponse)

    @routes.post("/v1/load_lora_adapter", openapi_extra=json_body(LoadAdapterBody))
    async def load_lora_adapter(request: Request) -> str:
        body = await bodies.read(request, LoadAdapterBody.read)
        await gateway.models.load(body.lora_name, body.lora_path, body.load_inplace)
        return f"{body.lora_name!r} is loaded.\n"

    @routes.post("/v1/unload_lora_adapter", openapi_extra=json_body(UnloadAdapterBody))
    async def unload_lora_adapter(request: Request) -> str:
        body = await bodies.read(request, UnloadAdapterBody.read)
        await gateway.models.unload(body.lora_name)
        return f"{body.lora_name!r} is unloaded.\n"

    return routes
