"""Runs an ASGI application beside the gRPC server, on the same event loop."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import uvicorn

from triptych.errors import StartupError
from triptych.rpc.addresses import join_address
from triptych.settings import FrontSettings

# Java's client offers HTTP/2 with every request, and is rightly answered in HTTP/1.1.
UPGRADE_WARNINGS = ("Unsupported upgrade request", "No supported WebSocket library")
logging.getLogger("uvicorn.error").addFilter(
    lambda record: not str(record.msg).startswith(UPGRADE_WARNINGS)
)


class _Uvicorn(uvicorn.Server):
    """A uvicorn server that leaves signals to the process, which stops both of its servers."""

    def capture_signals(self) -> Any:
        return nullcontext()


def listen(host: str, port: int, is_shared: bool) -> socket.socket:
    """The kernel spreads a shared port's connections over the processes that listen on it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048, reuse_port=is_shared)
    except OSError as error:
        raise StartupError(f"cannot listen on {join_address(host, port)}: {error}") from None


@asynccontextmanager
async def serve_http(app: Any, settings: FrontSettings) -> AsyncIterator[str]:
    """Yields the server's URL."""
    host = settings.host
    listener = listen(host, settings.http_port, is_shared=settings.gateway_workers > 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a tiny packet
    config = uvicorn.Config(
        app,
        http="h11",  # httptools, taken by default if installed, puts no limit on headers
        lifespan="off",
        log_config=None,
        log_level="warning",
        timeout_keep_alive=75,  # longer than clients keep theirs, or a reuse races with the close
        timeout_graceful_shutdown=1,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        ssl_ca_certs=str(settings.tls_client_ca) if settings.tls_client_ca else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
    )
    server = _Uvicorn(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield f"{settings.scheme}://{join_address(host, listener.getsockname()[1])}"
    finally:
        server.should_exit = True
        await serving
