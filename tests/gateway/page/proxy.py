"""A reverse proxy that serves a gateway under a path prefix, and fails when a test tells it to."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress
from urllib.parse import urlsplit

PREFIX = b"/team/triptych"


class Proxy:
    def __init__(self, gateway_url):
        self.url = ""
        self.status = None  # if set, every request gets it, with an HTML body
        self.is_down = False  # if set, every connection is closed with no answer
        self.paths_outside_prefix = []
        self._gateway = urlsplit(gateway_url)
        self._clients = set()

    def break_connections(self):
        for client in self._clients:
            client.transport.abort()

    async def serve(self, reader, client):
        self._clients.add(client)
        with closing(client), suppress(ConnectionError, asyncio.IncompleteReadError):
            method, path, rest = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
            if not path.startswith(PREFIX + b"/"):
                self.paths_outside_prefix.append(path)
                await _refuse(404, reader, client)
            elif self.status:
                await _refuse(self.status, reader, client)
            elif not self.is_down:
                # One request on each connection, so that only its first line needs rewriting.
                rest = rest.replace(b"Connection: keep-alive", b"Connection: close")
                head = b" ".join([method, path.removeprefix(PREFIX), rest])
                await self._forward(head, reader, client)
        self._clients.remove(client)

    async def _forward(self, head, reader, client):
        answer, gateway = await asyncio.open_connection(self._gateway.hostname, self._gateway.port)
        gateway.write(head)
        await asyncio.gather(_pipe(reader, gateway), _pipe(answer, client))


async def _pipe(reader, writer):
    with closing(writer), suppress(ConnectionError):
        while piece := await reader.read(2**16):
            writer.write(piece)


async def _refuse(status, reader, client):
    body = f"<html><h1>{status}</h1></html>"
    headers = f"content-type: text/html\r\ncontent-length: {len(body)}\r\nconnection: close"
    client.write(f"HTTP/1.1 {status} Refused\r\n{headers}\r\n\r\n{body}".encode())
    await reader.read()  # closing with the request unread would reset the connection


@asynccontextmanager
async def running_proxy(gateway_url):
    proxy = Proxy(gateway_url)
    with closing(await asyncio.start_server(proxy.serve, "127.0.0.1", 0)) as server:
        proxy.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{PREFIX.decode()}/"
        yield proxy
        proxy.break_connections()
