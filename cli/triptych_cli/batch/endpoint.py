"""The gateway's HTTP API, as a batch uses it."""

import json
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import httpx2

from triptych.client.clients import is_http
from triptych.client.http_transport import CONNECT_SECONDS, http_options, reply_error
from triptych.errors import InvalidRequest, Unavailable
from triptych.rpc.addresses import join_address, split_address
from triptych.rpc.security import bearer
from triptych_cli.batch.items import BatchStopped
from triptych_cli.batch.upload import Upload
from triptych_cli.connection import Connection

Status = dict[str, Any]  # the body of /status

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

    def __init__(self, url: str, connection: Connection) -> None:
        self.url = url
        self._options = http_options(url, connection.tls_files)
        self._headers = {"content-type": "application/json", **dict(bearer(connection.api_key))}
        # A client for each connection, since a shared one goes over all of them for each request.
        self._clients: list[httpx2.AsyncClient] = []
        self._idle: list[httpx2.AsyncClient] = []

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()

    async def status(self) -> Status:
        return await self._call("GET", "/status", expected="workers")

    async def check_request(self, body: dict[str, Any], route: str | None) -> None:
        """Have the gateway check a request in full. For a chat, the model is not run."""
        try:
            if route:
                with suppress(Unavailable):  # a busy stack says nothing against the request
                    await self._call("POST", route, expected="data", content=json.dumps(body))
                return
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
        headers = {"content-length": str(upload.size), "x-triptych-keep-alive": "1"}
        reply = await self._request("POST", route, content=upload.chunks(), headers=headers)
        if reply.status_code != 202:
            return reply
        match json_body(reply):  # it needed a keep-alive, so the real reply is inside
            case {"status": status, "headers": late_headers, "body": body}:
                late_headers["x-request-id"] = reply.headers.get("x-request-id", "")
                return httpx2.Response(status, headers=late_headers, json=body)
        raise Unavailable("it broke before the answer's end")

    async def _call(self, method: str, route: str, expected: str, **options: Any) -> dict[str, Any]:
        response = await self._request(method, route, timeout=STATUS_SECONDS, **options)
        body = json_body(response)
        if response.is_success and expected in body:
            return body
        kind = InvalidRequest if response.status_code == 400 else Unavailable
        raise kind(str(reply_error(response)))

    async def _request(self, method: str, route: str, **options: Any) -> httpx2.Response:
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            response = await client.request(method, route, **options)
        except httpx2.RequestError as error:
            raise Unavailable(str(error) or type(error).__name__) from None
        finally:
            self._idle.append(client)
        if response.status_code == 401:
            raise BatchStopped("the gateway refuses the key; give its --api-key")
        if response.status_code == 403:
            raise BatchStopped(f"the gateway refuses every request: {reply_error(response)}")
        return response

    def _new_client(self) -> httpx2.AsyncClient:
        verify = self._options["verify"]
        client = httpx2.AsyncClient(
            **self._options,
            headers=self._headers,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            transport=httpx2.AsyncHTTPTransport(verify=verify, socket_options=KEEP_ALIVE),
        )
        self._clients.append(client)
        return client


def json_body(response: httpx2.Response) -> dict[str, Any]:
    """Empty if the body is not a JSON object, as a proxy's error page is not."""
    with suppress(ValueError):
        if isinstance(body := response.json(), dict):
            return body
    return {}


@asynccontextmanager
async def connect(connection: Connection) -> AsyncIterator[Endpoint]:
    """Given a gRPC address, it asks there for the HTTP port."""
    if is_http(connection.gateway):
        url, model = connection.gateway, None
        advice = "Start one with `triptych up`, or set --gateway. For TLS, see --ca"
    else:
        url, model = _ask_for_url(connection)
        advice = "If its HTTP port is published as another, give that URL as --gateway"
    async with aclosing(Endpoint(url, connection)) as endpoint:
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
    scheme = "https" if connection.tls_files else "http"
    return f"{scheme}://{join_address(host, status.http_port)}", status.model
