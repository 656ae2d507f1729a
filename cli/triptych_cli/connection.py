"""How the client commands reach the gateway."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from triptych.client import DEFAULT_ADDRESS, AsyncClient, Client, Tls
from triptych.client.clients import is_http
from triptych.errors import ConnectionFailed, InvalidRequest
from triptych.rpc.addresses import split_address
from triptych.settings import Settings

DIAL_SECONDS = 2


class Connection(Settings):
    """The flags that say where the gateway is, and how to prove who we are to it."""

    gateway: str = DEFAULT_ADDRESS
    """The gateway's gRPC host:port, or the URL of its HTTP API."""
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

    @property
    def tls_files(self) -> Tls | None:
        """None if no flag asks for TLS."""
        tls = Tls(self.ca, self.client_cert, self.client_key)
        return tls if self.tls or tls != Tls() else None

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
        try:
            yield self.tls_files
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
        except* (OSError, ValueError, InvalidRequest):
            pass  # the dial has told us nothing
        return text


def _dial(address: str) -> None:
    """Open and close a plain connection to host:port, unix:FILE or a URL."""
    if address.startswith("unix:"):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(DIAL_SECONDS)
            connection.connect(address.removeprefix("unix:"))
    elif is_http(address):
        url = urlsplit(address)
        port = url.port or (443 if url.scheme == "https" else 80)
        socket.create_connection((url.hostname, port), DIAL_SECONDS, all_errors=True).close()
    else:
        socket.create_connection(split_address(address), DIAL_SECONDS, all_errors=True).close()
