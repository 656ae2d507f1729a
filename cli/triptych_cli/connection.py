"""How the client commands reach the gateway."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import typer

from triptych.client import DEFAULT_ADDRESS, AsyncClient, Client, Tls
from triptych.errors import ConnectionFailed, InvalidRequest
from triptych.rpc.addresses import split_address
from triptych.settings import Settings

DIAL_SECONDS = 2


class Connection(Settings):
    """The flags that say where the gateway is, and how to prove who we are to it."""

    gateway: str = DEFAULT_ADDRESS
    """The gateway's gRPC host:port."""
    api_key: str | None = None
    """The gateway's --api-key."""
    tls: bool = False
    """Use TLS, and trust the public authorities."""
    ca: Path | None = None
    """Use TLS, and trust this authority."""
    client_cert: Path | None = None
    """The certificate to show, for mutual TLS."""
    client_key: Path | None = None
    """The private key of --client-cert."""

    @contextmanager
    def open(self, timeout: float | None = None) -> Iterator[Client]:
        with self._dialling() as tls, Client(self.gateway, timeout, self.api_key, tls) as client:
            yield client

    @asynccontextmanager
    async def open_async(self) -> AsyncIterator[AsyncClient]:
        with self._dialling() as tls:
            async with AsyncClient(self.gateway, None, self.api_key, tls) as client:
                yield client

    @contextmanager
    def _dialling(self) -> Iterator[Tls | None]:
        """Yields what to dial with, and explains a connection that fails."""
        if self.gateway.startswith(("http://", "https://")):
            raise typer.BadParameter("give the gRPC host:port, not a URL", param_hint="--gateway")
        tls = Tls(self.ca, self.client_cert, self.client_key)
        try:
            yield tls if self.tls or tls != Tls() else None
        except ConnectionFailed as error:
            raise ConnectionFailed(self._explain(error)) from None

    def _explain(self, error: ConnectionFailed) -> str:
        """Say what to try next. gRPC gives the cause only as text, so dial again to learn it."""
        text = f"cannot connect to {self.gateway} ({error}). For TLS, see --ca and --client-cert"
        try:
            _dial(self.gateway)
        except* (ConnectionRefusedError, FileNotFoundError):
            text = (
                f"no gateway answers at {self.gateway}. Start one with `triptych up`, or set "
                "--gateway"
            )
        except* socket.gaierror:
            text = str(error)  # the name does not resolve, as gRPC already says
        except* (OSError, UnicodeError, InvalidRequest):
            pass  # the dial has told us nothing
        return text


def _dial(address: str) -> None:
    """Open and close a plain connection to host:port or unix:FILE."""
    if address.startswith("unix:"):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(DIAL_SECONDS)
            connection.connect(address.removeprefix("unix:"))
    else:
        socket.create_connection(split_address(address), DIAL_SECONDS, all_errors=True).close()
