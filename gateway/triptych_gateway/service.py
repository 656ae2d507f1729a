"""Puts the gateway together and runs its two fronts."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from triptych.models.checkpoint import Checkpoint
from triptych.rpc.server import Server
from triptych.settings import GatewaySettings
from triptych_gateway.api.grpc_service import GatewayService
from triptych_gateway.api.http.app import create_app
from triptych_gateway.api.http.server import serve_http
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.request.pipeline import Pipeline

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gateway:
    server: Server
    url: str


@asynccontextmanager
async def serve(settings: GatewaySettings) -> AsyncIterator[Gateway]:
    checkpoint = Checkpoint(settings.model)
    server = Server(settings, settings.api_key, "--api-key")
    fleet = Fleet(settings, checkpoint, server.tasks)
    pipeline = Pipeline(checkpoint, settings, fleet, server.tasks)
    app = create_app(pipeline, settings, is_draining=lambda: server.draining)
    server.add(GatewayService(pipeline))
    await server.set_healthy(False)
    async with serve_http(app, settings) as url:
        await server.start(settings.grpc_port)
        server.tasks.spawn(fleet.watch(server.set_healthy))
        logger.info("serving on %s and, for gRPC, %s", url, server.address)
        try:
            yield Gateway(server, url)
        finally:
            await server.drain(lambda: pipeline.active_requests > 0)
            await server.stop()
            await fleet.close()
