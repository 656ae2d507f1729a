"""Calls the gateway over gRPC."""

from collections.abc import AsyncGenerator, Generator
from typing import Any

from triptych import v1 as pb
from triptych.rpc.calls import calling, open_blocking_channel, open_channel
from triptych.rpc.security import Metadata, Tls


class GrpcTransport:
    """Yields a call's responses, of which only Generate has more than one."""

    def __init__(self, address: str, timeout: float | None, tls: Tls | None) -> None:
        self._timeout = timeout
        self._channel = open_blocking_channel(address, tls)
        self._gateway = pb.GatewayServiceStub(self._channel)

    def call(self, method: str, request: Any, metadata: Metadata) -> Generator[Any]:
        with calling():
            reply = getattr(self._gateway, method)(request, self._timeout, metadata)
            if method != "Generate":
                yield reply
                return
            try:
                yield from reply
            finally:
                reply.cancel()

    def close(self) -> None:
        self._channel.close()


class AsyncGrpcTransport:
    """The asyncio version of `GrpcTransport`."""

    def __init__(self, address: str, timeout: float | None, tls: Tls | None) -> None:
        self._timeout = timeout
        self._channel = open_channel(address, tls)
        self._gateway = pb.GatewayServiceStub(self._channel)

    async def call(self, method: str, request: Any, metadata: Metadata) -> AsyncGenerator[Any]:
        call = getattr(self._gateway, method)(request, timeout=self._timeout, metadata=metadata)
        try:
            with calling():
                if method != "Generate":
                    yield await call
                    return
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()
