"""Puts the gateway together and runs its gRPC and HTTP servers."""

import logging
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

from triptych.models.checkpoint import Checkpoint
from triptych.rpc.addresses import is_loopback
from triptych.rpc.credentials import with_api_key, with_worker_token
from triptych.rpc.server import Server
from triptych.settings import GatewaySettings
from triptych_gateway.api.grpc_service import GatewayService
from triptych_gateway.api.http.app import create_app
from triptych_gateway.api.http.server import listen, serve_http
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.gateway import Gateway
from triptych_gateway.siblings import Siblings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningGateway:
    """A gateway that listens: its gRPC server, the URL of its HTTP server, and its workers."""

    server: Server
    url: str
    fleet: Fleet
    cut_answers: Callable[[], None]  # ends each with an error


@asynccontextmanager
async def serve(
    settings: GatewaySettings, siblings: Siblings | None = None
) -> AsyncIterator[RunningGateway]:
    settings = _with_secrets(settings, is_announced=not (siblings and siblings.index))
    checkpoint = Checkpoint.from_settings(settings)
    server = Server(settings, settings.api_key, "--api-key", shares_port=bool(siblings))
    fleet = Fleet(settings, checkpoint, server.tasks)
    gateway = Gateway(checkpoint, settings, fleet, server.tasks, siblings)
    await gateway.warm_up()
    app = create_app(gateway, settings)
    server.add(GatewayService(gateway))
    server.calls.identify = gateway.keys.identify
    server.calls.on_end = gateway.metrics.count_request
    await server.set_healthy(False)
    if siblings and siblings.index == 0:
        for port in (settings.http_port, settings.grpc_port):
            listen(settings.host, port, is_shared=False).close()  # not with another gateway
    elif siblings:
        await fleet.meet()  # the gateway is serving already, so this process must be ready to
    reporting = siblings.reporting(gateway.metrics.report) if siblings else nullcontext()
    async with reporting, serve_http(app, settings) as url:
        gateway.http_port = int(url.rpartition(":")[2])
        await server.start(settings.grpc_port)
        server.tasks.spawn(fleet.watch(server.set_healthy))
        server.tasks.spawn(gateway.models.check_fixed())
        server.tasks.spawn(gateway.models.keep_in_step())
        logger.info("serving on %s and, for gRPC, %s", url, server.address)
        try:
            yield RunningGateway(server, url, fleet, gateway.cut_answers)
        finally:
            gateway.is_draining = True
            gateway.refuses_requests = settings.refuse_while_draining
            await server.drain(lambda: gateway.active_requests > 0)
            gateway.cut_answers()
            await server.stop()
            await fleet.close()


def _with_secrets(given: GatewaySettings, is_announced: bool) -> GatewaySettings:
    settings = with_api_key(given, given.published_host or given.host)
    if is_announced and settings.api_key != given.api_key:
        # Not a log line, which --log-level could hide.
        print(f"Callers need this made-up API key: {settings.api_key}", file=sys.stderr)
    addresses = given.encoder_addresses + given.prefill_addresses + given.decode_addresses
    hosts = [given.host, *(address.rpartition(":")[0].strip("[]") for address in addresses)]
    return settings if all(map(is_loopback, hosts)) else with_worker_token(settings)
