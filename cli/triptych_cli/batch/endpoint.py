"""The gateway's HTTP API, as a batch uses it."""

import json
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx2

from triptych.errors import InvalidRequest, Unavailable
from triptych.rpc.addresses import join_address, split_address
from triptych.rpc.security import Tls, bearer
from triptych_cli.batch.items import BatchStopped
from triptych_cli.batch.upload import Upload
from triptych_cli.connection import Connection

Status = dict[str, Any]  # the body of /status

CONNECT_SECONDS = 10
STATUS_SECONDS = 15  # the gateway itself waits for several seconds on a frozen worker
# An answer may take any time, so only TCP's probes can tell that the other host has gone.
KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10))
        if hasattr(socket, name)
    ),
]


class Endpoint:
    """An HTTP client for one gateway."""

    def __init__(self, url: str, http: httpx2.AsyncClient) -> None:
        self.url = url
        self._http = http

    async def status(self) -> Status:
        return await self._call("GET", "/status", expected="workers")

    async def served_models(self) -> list[str]:
        models = await self._call("GET", "/v1/models", expected="data")
        return [model["id"] for model in models["data"]]

    async def check_request(self, body: dict[str, Any]) -> None:
        """Have the gateway check a chat request in full, without running the model."""
        try:
            tokens = await self._call(
                "POST", "/tokenize", expected="count", content=json.dumps(body)
            )
        except InvalidRequest as error:
            raise BatchStopped(f"the gateway would refuse every file: {error}") from None
        needed = tokens["count"] + (body["max_tokens"] or 1)
        if needed > tokens["max_model_len"]:
            raise BatchStopped(
                f"the prompt and --max-tokens come to {needed} tokens, which is more than the "
                f"model's context of {tokens['max_model_len']}"
            )

    async def post(self, route: str, upload: Upload) -> httpx2.Response:
        headers = {"content-length": str(upload.size)}
        return await self._request("POST", route, content=upload.chunks(), headers=headers)

    async def _call(self, method: str, route: str, expected: str, **options: Any) -> dict[str, Any]:
        response = await self._request(method, route, timeout=STATUS_SECONDS, **options)
        body = json_body(response)
        if response.is_success and expected in body:
            return body
        kind = InvalidRequest if response.status_code == 400 else Unavailable
        raise kind(error_message(response))

    async def _request(self, method: str, route: str, **options: Any) -> httpx2.Response:
        try:
            response = await self._http.request(method, route, **options)
        except httpx2.RequestError as error:
            raise Unavailable(str(error) or type(error).__name__) from None
        if response.status_code == 401:
            raise BatchStopped("the gateway refuses the key; give its --api-key")
        if response.status_code == 403:
            raise BatchStopped(f"the gateway refuses every request: {error_message(response)}")
        return response


def json_body(response: httpx2.Response) -> dict[str, Any]:
    """Empty if the body is not a JSON object, as a proxy's error page is not."""
    with suppress(ValueError):
        if isinstance(body := response.json(), dict):
            return body
    return {}


def error_message(response: httpx2.Response) -> str:
    match json_body(response):
        case {"error": {"message": str(message)}}:
            return message
    return f"an unexpected reply, with HTTP status {response.status_code}: {response.text[:100]!r}"


@asynccontextmanager
async def connect(connection: Connection) -> AsyncIterator[Endpoint]:
    """`--gateway` is the URL of the HTTP API or, as for `ask`, the gRPC address."""
    if connection.gateway.startswith("http://") and _wants_tls(connection):
        raise BatchStopped("with the flags for TLS, --gateway must begin with https://")
    if connection.gateway.startswith(("http://", "https://")):
        url, model = connection.gateway.rstrip("/").removesuffix("/v1"), None
        advice = "Start one with `triptych up`, or set --gateway. For TLS, see --ca"
    else:
        url, model = _ask_for_url(connection)
        advice = "If its HTTP port is published as another, give that URL as --gateway"
    transport = httpx2.AsyncHTTPTransport(
        verify=_tls_context(connection) if url.startswith("https") else False,
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
        socket_options=KEEP_ALIVE,
    )
    try:
        http = httpx2.AsyncClient(
            base_url=url,
            headers={"content-type": "application/json", **dict(bearer(connection.api_key))},
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            transport=transport,
            trust_env=False,  # a proxy set for model downloads must not carry these
        )
    except httpx2.InvalidURL as error:
        raise BatchStopped(f"--gateway is not a valid URL: {error}") from None
    async with http:
        endpoint = Endpoint(url, http)
        try:
            status = await endpoint.status()
        except (Unavailable, InvalidRequest) as error:
            raise BatchStopped(f"no gateway answers at {url} ({error}). {advice}") from None
        if model not in (None, status["model"]):
            raise BatchStopped(f"{url} is another gateway than {connection.gateway}. {advice}")
        yield endpoint


def _ask_for_url(connection: Connection) -> tuple[str, str]:
    """The URL of the gateway that has this gRPC address, and the name of its model."""
    with connection.open(timeout=STATUS_SECONDS) as client:
        status = client.status()
    if connection.gateway.startswith("unix:") or not status.http_port:
        raise BatchStopped("give the URL of this gateway's HTTP API as --gateway")
    host, _ = split_address(connection.gateway)
    scheme = "https" if _wants_tls(connection) else "http"
    return f"{scheme}://{join_address(host, status.http_port)}", status.model


def _wants_tls(connection: Connection) -> bool:
    return any([connection.tls, connection.ca, connection.client_cert, connection.client_key])


def _tls_context(connection: Connection) -> ssl.SSLContext:
    Tls(connection.ca, connection.client_cert, connection.client_key).credentials()  # checks them
    try:
        context = ssl.create_default_context(cafile=connection.ca)
        if connection.client_cert:
            context.load_cert_chain(connection.client_cert, connection.client_key, password="")
    except ssl.SSLError as error:
        raise BatchStopped(f"--ca, --client-cert or --client-key is wrong: {error}") from None
    return context
