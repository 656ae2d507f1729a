"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from triptych.errors import InvalidRequest, NotFound, TriptychError, Unauthenticated
from triptych.protocol.status import status_document
from triptych.rpc.admission import Reservation
from triptych.rpc.security import is_authorised
from triptych.settings import FrontSettings
from triptych_gateway.api.http.tracing import Traced
from triptych_gateway.api.openai.chat_request import read_chat_request, read_image_request
from triptych_gateway.api.openai.chat_response import ChatResponse
from triptych_gateway.api.openai.errors import error_response
from triptych_gateway.request.pipeline import Pipeline

Parsed = TypeVar("Parsed")

CHAT_COMPLETIONS = "/v1/chat/completions"
SMALL_BODY_BYTES = 2**20  # always read, so that a flood of images turns no text away
PAGE = Path(__file__).with_name("page.html")
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)


def create_app(
    pipeline: Pipeline, settings: FrontSettings, is_draining: Callable[[], bool]
) -> FastAPI:
    async def check_key(request: Request) -> None:
        if not is_authorised(request.headers.get("authorization"), settings.api_key):
            raise Unauthenticated("send the server's --api-key as `Authorization: Bearer ...`")

    async def read(request: Request, parse: Callable[[bytes, FrontSettings], Parsed]) -> Parsed:
        with pipeline.memory.reserve() as memory:
            body = await _read_body(request, settings.max_request_bytes, memory)
            return await asyncio.to_thread(parse, body, settings)

    app = FastAPI(openapi_url=None)
    app.add_middleware(Traced, path=CHAT_COMPLETIONS)
    guarded = [Depends(check_key)]
    started, page = int(time.time()), PAGE.read_bytes()

    @app.post(CHAT_COMPLETIONS, dependencies=guarded)
    async def chat_completions(request: Request) -> Response:
        try:
            chat, message = await read(request, read_chat_request)
        except TriptychError as error:
            pipeline.metrics.count_request("gateway", error.code)
            raise
        return ChatResponse(chat, chat.model or pipeline.model_names[0], pipeline.generate(message))

    @app.post("/embed", dependencies=guarded)
    async def embed(request: Request) -> Response:
        image = await read(request, read_image_request)
        return Response(await pipeline.embed(image), media_type="application/octet-stream")

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in pipeline.model_names]}

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> dict[str, Any]:
        if name not in pipeline.model_names:
            raise NotFound(f"model {name[:200]!r} is not served")
        return {"id": name, "object": "model", "created": started, "owned_by": "triptych"}

    @app.get("/")
    async def home() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": PAGE_POLICY})

    @app.get("/health")
    async def health() -> Response:
        if problem := "the gateway is draining" if is_draining() else pipeline.fleet.problem():
            return JSONResponse({"status": "unavailable", "problem": problem}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/status", dependencies=guarded)
    async def status() -> dict[str, Any]:
        return status_document(await pipeline.status())

    @app.post("/cache/clear", dependencies=guarded)
    async def clear_caches() -> dict[str, int]:
        return {"workers": await pipeline.fleet.clear_caches()}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(pipeline.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/metrics/targets", dependencies=guarded)
    async def metrics_targets() -> list[dict[str, Any]]:
        """The workers, for Prometheus's HTTP service discovery."""
        addresses = {replica.info.metrics_address for replica in pipeline.fleet.replicas()}
        return [{"targets": sorted(addresses - {""})}]

    @app.exception_handler(TriptychError)
    async def our_error(request: Request, error: TriptychError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        kind = NotFound if error.status_code == 404 else InvalidRequest
        return error_response(kind(error.detail), error.status_code)

    return app


async def _read_body(request: Request, limit: int, memory: Reservation) -> bytes:
    too_large = HTTPException(413, f"the body is over the limit of {limit} (--max-request-bytes)")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
            if len(body) > SMALL_BODY_BYTES:
                memory.add(len(chunk))
    except ClientDisconnect:
        raise InvalidRequest("the body was cut short") from None
    return bytes(body)
