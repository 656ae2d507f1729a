"""`triptych health` asks one service whether it is ready."""

from typing import Annotated

import typer

from triptych.client import DEFAULT_ADDRESS
from triptych.errors import Unavailable
from triptych.rpc.calls import calling, open_blocking_channel
from triptych_cli.extras import require

TIMEOUT_SECONDS = 5


def health(
    address: Annotated[
        str, typer.Argument(help="A service's gRPC host:port, or unix:FILE.")
    ] = DEFAULT_ADDRESS,
) -> None:
    """Exit with 0 if a service can take requests. For container health checks."""
    require("service")
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    with open_blocking_channel(address) as channel, calling(address):
        check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
        response = check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_SECONDS)
    if response.status != health_pb2.HealthCheckResponse.SERVING:
        raise Unavailable(f"{address} is not ready")
    print(f"{address} is ready")
