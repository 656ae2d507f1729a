"""How the client commands reach the gateway."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from triptych.client import Client
from triptych.errors import Unavailable

GatewayOption = Annotated[
    str, typer.Option(envvar="TRIPTYCH_GATEWAY", help="The gateway's gRPC host:port.")
]


@contextmanager
def connect(address: str) -> Iterator[Client]:
    if address.startswith(("http://", "https://")):
        raise typer.BadParameter("give the gRPC host:port, not a URL", param_hint="--gateway")
    with Client(address) as client:
        try:
            yield client
        except Unavailable as error:
            if not str(error).startswith("failed to connect"):
                raise
            raise Unavailable(
                f"no gateway answers at {address}. Start one with `triptych up`, or set --gateway"
            ) from None
