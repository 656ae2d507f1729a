"""The HTTP application: each dialect's routes, our own, and the errors."""

import asyncio
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from triptych.errors import (
    DeadlineExceeded,
    Forbidden,
    InvalidRequest,
    NotFound,
    TriptychError,
)
from triptych.protocol.status import status_document
from triptych.settings import FrontSettings
from triptych.version import VERSION
from triptych_gateway.api.adapters import adapter_routes
from triptych_gateway.api.anthropic import errors as anthropic_errors
from triptych_gateway.api.anthropic.routes import MESSAGES, anthropic_routes
from triptych_gateway.api.body_reader import BodyReader, as_it_is
from triptych_gateway.api.embedding import EmbedBody, read_embed_body
from triptych_gateway.api.grpc_service import GatewayService
from triptych_gateway.api.http.access import HttpAccess
from triptych_gateway.api.http.page_routes import page_routes
from triptych_gateway.api.http.recording import ID_HEADERS, RecordingMiddleware
from triptych_gateway.api.http.rpc_routes import rpc_routes
from triptych_gateway.api.openai import errors as openai_errors
from triptych_gateway.api.openai.routes import openai_routes
from triptych_gateway.api.openapi import FILE, describe, json_body
from triptych_gateway.api.retrieval.routes import retrieval_routes
from triptych_gateway.api.tokenize import vllm_routes
from triptych_gateway.gateway import Gateway

ERRORS_BY_STATUS = {403: Forbidden, 404: NotFound, 408: DeadlineExceeded}
SIZE_LIMITS = {f"max_{kind}_bytes" for kind in ("request", "image", "document", "video", "audio")}


def create_app(gateway: Gateway, settings: FrontSettings) -> ASGIApp:
    access = HttpAccess(settings, gateway.keys)
    guarded = [Depends(access.check_caller)]
    for_admins = [Depends(access.check_admin)]
    bodies = BodyReader(settings, gateway.queues.memory, gateway.models.choose)

    app = FastAPI(
        title="Triptych",
        version=VERSION,
        openapi_url=None,  # its route would skip the check of the host
        generate_unique_id_function=lambda route: route.name,
        dependencies=[Depends(access.check_host)],
    )
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],  # each SDK adds its own
            allow_private_network=True,
            expose_headers=["retry-after", "x-should-retry", *ID_HEADERS],
        )
    for routes in (openai_routes, anthropic_routes, vllm_routes, adapter_routes, retrieval_routes):
        app.include_router(routes(gateway, bodies), dependencies=guarded)
    app.include_router(rpc_routes(GatewayService(gateway), bodies, settings), dependencies=guarded)
    app.include_router(page_routes())

    @app.post(
        "/embed",
        dependencies=guarded,
        openapi_extra=json_body(EmbedBody),
        response_class=Response,
        responses={200: FILE},
    )
    async def embed(request: Request) -> Response:
        file = await gateway.embed(*await bodies.read(request, read_embed_body))
        return Response(file, media_type="application/octet-stream")

    @app.post("/pages", dependencies=guarded, openapi_extra={"requestBody": FILE})
    async def pages(request: Request) -> dict[str, int]:
        """Counts a document's pages, so that a person can choose among them."""
        document = await bodies.read(request, as_it_is)
        return {"pages": await gateway.count_pages(document)}

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        app.openapi_schema = app.openapi_schema or await asyncio.to_thread(describe, app)
        return JSONResponse(app.openapi_schema)

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": app.version}

    @app.get("/health")
    async def health() -> Response:
        if problem := gateway.problem():
            return JSONResponse({"status": "unavailable", "problem": problem}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/status", dependencies=guarded)
    async def status() -> dict[str, Any]:
        return status_document(await gateway.status())

    @app.get("/progress/{progress_id}", dependencies=guarded)
    async def progress(progress_id: str) -> dict[str, str | None]:
        return {"stage": gateway.progress.stage_of(progress_id)}

    @app.get("/limits", dependencies=guarded)
    async def limits() -> dict[str, int]:
        """Lets a client refuse a file without uploading it."""
        return settings.model_dump(include=SIZE_LIMITS)

    @app.post("/cache/clear", dependencies=guarded)
    async def clear_caches() -> dict[str, int]:
        return {"workers": await gateway.clear_caches()}

    # They count each caller's work.
    @app.get(
        "/metrics",
        dependencies=for_admins if settings.api_keys else [],
        response_class=PlainTextResponse,
    )
    async def metrics() -> Response:
        return Response(await gateway.metrics_text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/metrics/targets", dependencies=for_admins)
    async def metrics_targets() -> list[dict[str, Any]]:
        """The workers, for Prometheus's HTTP service discovery."""
        addresses = {replica.info.metrics_address for replica in gateway.fleet.replicas()}
        return [{"targets": sorted(addresses - {""})}]

    @app.exception_handler(TriptychError)
    async def our_error(request: Request, error: TriptychError) -> Response:
        return _error_response(request, error)

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        kind = ERRORS_BY_STATUS.get(error.status_code, InvalidRequest)
        ours = kind(error.detail)
        ours.cause = error.detail  # none of these quotes the body
        response = _error_response(request, ours, error.status_code)
        response.headers.update(error.headers or {})
        return response

    return RecordingMiddleware(app, gateway.metrics.count_request)


def _error_response(request: Request, error: Exception, status: int | None = None) -> Response:
    if request.scope["path"].startswith(MESSAGES):
        return anthropic_errors.error_response(error, status)
    return openai_errors.error_response(error, status)
