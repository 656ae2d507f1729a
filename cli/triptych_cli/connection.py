"""How the client commands reach the gateway."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from triptych.client import DEFAULT_ADDRESS, Client, Tls
from triptych.errors import Unavailable
from triptych.settings import Settings


class Connection(Settings):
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
        if self.gateway.startswith(("http://", "https://")):
            raise typer.BadParameter("give the gRPC host:port, not a URL", param_hint="--gateway")
        tls = Tls(self.ca, self.client_cert, self.client_key)
        wants_tls = self.tls or tls != Tls()
        with Client(self.gateway, timeout, self.api_key, tls if wants_tls else None) as client:
            try:
                yield client
            except Unavailable as error:
                if not str(error).startswith("failed to connect"):
                    raise
                raise Unavailable(self._explain(str(error))) from None

    def _explain(self, failure: str) -> str:
        if "refused" in failure or "No such file" in failure:
            return (
                f"no gateway answers at {self.gateway}. Start one with `triptych up`, or set "
                "--gateway"
            )
        reason = failure.partition("last error: ")[2]
        return f"cannot connect to {self.gateway} ({reason}). For TLS, see --ca and --client-cert"
