"""`triptych health` asks one service whether it is ready."""

from typing import Annotated

import typer

from triptych.client import DEFAULT_ADDRESS
from triptych.client.clients import is_http
from triptych.errors import Unavailable
from triptych.rpc.calls import calling, open_blocking_channel
from triptych_cli.extras import require

TIMEOUT_SECONDS = 5


def health(
    address: Annotated[
        str, typer.Argument(help="A service's gRPC host:port or unix:FILE, or a gateway's URL.")
    ] = DEFAULT_ADDRESS,
) -> None:
    """Exit with 0 if a service can take requests. For container health checks."""
    if not (_answers_http(address) if is_http(address) else _answers_grpc(address)):
        raise Unavailable(f"{address} is not ready")
    print(f"{address} is ready")


def _answers_http(url: str) -> bool:
    import httpx2

    from triptych.client.http_transport import http_options

    with httpx2.Client(**http_options(url, None), timeout=TIMEOUT_SECONDS) as http:
        try:
            return http.get("/health").is_success
        except httpx2.RequestError as error:
            raise Unavailable(f"{url}: {error}") from None


def _answers_grpc(address: str) -> bool:
    require("service")
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    with open_blocking_channel(address) as channel, calling(address):
        check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
        response = check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_SECONDS)
    return bool(response.status == health_pb2.HealthCheckResponse.SERVING)
