"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from triptych.errors import InvalidRequest, NotFound, TriptychError
from triptych.serving.settings import Limits
from triptych.status import status_document
from triptych_gateway.http.chat_request import read_chat_request
from triptych_gateway.http.chat_response import ChatResponse
from triptych_gateway.http.errors import error_response
from triptych_gateway.http.traced import Traced
from triptych_gateway.pipeline import Pipeline

CHAT_COMPLETIONS = "/v1/chat/completions"


def create_app(pipeline: Pipeline, limits: Limits, is_draining: Callable[[], bool]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(Traced, path=CHAT_COMPLETIONS)
    started = int(time.time())

    @app.post(CHAT_COMPLETIONS)
    async def chat_completions(request: Request) -> Response:
        body = await _read_body(request, limits.max_request_bytes)
        try:
            chat, message = await asyncio.to_thread(read_chat_request, body)
        except InvalidRequest as error:
            pipeline.metrics.count_request("gateway", error.code)
            raise
        return ChatResponse(chat, pipeline.model_name, pipeline.generate(message))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": pipeline.model_name, "created": started, "owned_by": "triptych"}
        return {"object": "list", "data": [model | {"object": "model"}]}

    @app.get("/health")
    async def health() -> Response:
        if problem := "the gateway is draining" if is_draining() else pipeline.fleet.problem():
            return JSONResponse({"status": "unavailable", "problem": problem}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/status")
    async def status() -> dict[str, Any]:
        return status_document(await pipeline.status())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(pipeline.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/metrics/targets")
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


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"the body is over the limit of {limit} (--max-request-bytes)")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise InvalidRequest("the body was cut short") from None
    return bytes(body)
