"""The gRPC server of any service."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.rpc.addresses import join_address
from triptych.rpc.interceptor import CallInterceptor
from triptych.rpc.security import bearer, server_credentials
from triptych.rpc.tasks import BackgroundTasks
from triptych.settings import NetworkSettings

KEEPALIVE_SECONDS = 30  # a caller that has vanished is dropped within twice this
LIVENESS = "liveness"  # a health name that is SERVING whether or not requests can be served


class Server:
    """A gRPC server with health checks, reflection, background tasks and a drain.

    Health and reflection are open to all. Our own services demand `token`, if there is one.
    """

    def __init__(
        self,
        settings: NetworkSettings,
        token: str | None,
        token_flag: str,
        shares_port: bool = False,
    ) -> None:
        bearer(token)  # refuses one that no caller could send
        self._tls = server_credentials(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        self.tasks = BackgroundTasks()
        self.address = ""
        self.draining = False
        self._settings = settings
        self._health: Any = health.aio.HealthServicer()
        self._names = [""]  # the empty name stands for the whole server
        self.calls = CallInterceptor(token, token_flag, settings.max_json_items)
        self._grpc = grpc.aio.server(
            interceptors=[self.calls],
            options=[
                ("grpc.max_receive_message_length", settings.max_request_bytes),
                # It is on by default, and a second server would then silently share the port.
                ("grpc.so_reuseport", int(shares_port)),
                ("grpc.http2.max_ping_strikes", 0),  # callers ping us to find a cut link
                ("grpc.keepalive_time_ms", KEEPALIVE_SECONDS * 1000),
                ("grpc.keepalive_timeout_ms", KEEPALIVE_SECONDS * 1000),
                ("grpc.http2.ping_timeout_ms", KEEPALIVE_SECONDS * 1000),
                ("grpc.http2.max_pings_without_data", 0),
            ],
        )

    def add(self, servicer: object) -> None:
        """Serve a subclass of one of the generated `...Servicer` classes."""
        base = type(servicer).__bases__[0].__name__
        getattr(pb, f"add_{base}_to_server")(servicer, self._grpc)
        self._names.append(f"triptych.v1.{base.removesuffix('Servicer')}")

    async def start(self, port: int) -> int:
        """Returns the port, which the system chooses if given 0."""
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflected = [*self._names[1:], health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(reflected, self._grpc)
        address = join_address(self._settings.host, port)
        try:
            if self._tls:
                port = self._grpc.add_secure_port(address, self._tls)
            else:
                port = self._grpc.add_insecure_port(address)
            if socket_file := self._settings.unix_socket:
                address = f"unix:{socket_file}"
                self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {address}; is the port in use?") from None
        self.address = join_address(self._settings.host, port)
        await self._grpc.start()
        return port

    async def set_healthy(self, healthy: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        healthy = healthy and not self.draining
        await self._health.set(LIVENESS, statuses.SERVING)
        for name in self._names:
            await self._health.set(name, statuses.SERVING if healthy else statuses.NOT_SERVING)

    async def drain(self, is_busy: Callable[[], bool], quiet_seconds: float = 0) -> None:
        """Turn health off, and carry on until idle for `quiet_seconds` or out of time."""
        self.draining = True
        await self.set_healthy(False)
        clock = asyncio.get_running_loop().time
        last_busy = started = clock()
        while clock() - started < self._settings.drain_seconds and not self.tasks.crashed.is_set():
            if is_busy():
                last_busy = clock()
            elif clock() - last_busy >= quiet_seconds:
                return
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        await self._grpc.stop(grace=0.2)
        await self.tasks.cancel()
