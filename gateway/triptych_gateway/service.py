"""Puts the gateway together and runs its gRPC and HTTP servers."""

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
from triptych_gateway.gateway import Gateway

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningGateway:
    """A gateway that listens: its gRPC server, and the URL of its HTTP server."""

    server: Server
    url: str


@asynccontextmanager
async def serve(settings: GatewaySettings) -> AsyncIterator[RunningGateway]:
    checkpoint = Checkpoint(settings.model)
    server = Server(settings, settings.api_key, "--api-key")
    fleet = Fleet(settings, checkpoint, server.tasks)
    gateway = Gateway(checkpoint, settings, fleet, server.tasks)
    app = create_app(gateway, settings, is_draining=lambda: server.draining)
    server.add(GatewayService(gateway))
    await server.set_healthy(False)
    async with serve_http(app, settings) as url:
        await server.start(settings.grpc_port)
        server.tasks.spawn(fleet.watch(server.set_healthy))
        logger.info("serving on %s and, for gRPC, %s", url, server.address)
        try:
            yield RunningGateway(server, url)
        finally:
            await server.drain(lambda: gateway.active_requests > 0)
            await server.stop()
            await fleet.close()
