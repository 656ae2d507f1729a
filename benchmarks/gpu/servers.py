"""Starts one server at a time, and times the answers that it streams."""

import asyncio
import io
import json
import os
import signal
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from triptych import AsyncClient
from triptych import v1 as pb
from triptych.rpc.addresses import free_port

HOST = "127.0.0.1"
START_SECONDS = ANSWER_SECONDS = 900
STOP_SECONDS = 40
SHOWN_ERROR_CHARACTERS = 300


class ServerError(Exception):
    """A server did not start, or did not do the work that it was asked for."""


@dataclass(frozen=True)
class Launch:
    """How to start a server. Its command names a free `{port}`, and Triptych's a `{grpc_port}`."""

    name: str
    command: list[str]
    is_triptych: bool = False
    batches: bool = True


@dataclass(frozen=True)
class Reply:
    """A streamed answer. Times are those of `time.perf_counter`."""

    sent: float
    arrivals: list[float]  # of the events that had text
    prompt_tokens: int
    tokens: int

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def token_seconds(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / (self.tokens - 1)


@dataclass(frozen=True)
class Server:
    """A server that is ready."""

    http: aiohttp.ClientSession
    grpc_address: str

    async def ask(self, body: bytes) -> Reply:
        sent = time.perf_counter()
        # Parsed afterwards, to keep the client's own work out of the times.
        lines = [(time.perf_counter(), line) async for line in self.lines(body)]
        return _parse_reply(sent, lines)

    async def lines(self, body: bytes) -> AsyncIterator[bytes]:
        """A refusal is an error, even a 429, since default settings should hold these loads."""
        headers = {"Content-Type": "application/json"}
        request = self.http.post("/v1/chat/completions", data=io.BytesIO(body), headers=headers)
        async with request as response:
            if not response.ok:
                reason = (await response.text())[:SHOWN_ERROR_CHARACTERS]
                raise ServerError(f"it answered {response.status}: {reason}")
            async for line in response.content:
                yield line

    async def status(self) -> pb.StatusResponse:
        async with AsyncClient(self.grpc_address) as client:
            return await client.status()

    async def links(self) -> list[pb.Link]:
        async with AsyncClient(self.grpc_address) as client:
            return await client.measure_links()


def parse_event(line: bytes) -> dict[str, Any]:
    """Empty for a line that carries no event."""
    event = json.loads(line.removeprefix(b"data: ")) if line.startswith(b"data: {") else {}
    if "error" in event:
        raise ServerError(f"it failed in mid-answer: {event['error']}")
    return event


def has_text(event: dict[str, Any]) -> bool:
    return any(choice["delta"].get("content") for choice in event.get("choices", []))


def _parse_reply(sent: float, lines: list[tuple[float, bytes]]) -> Reply:
    arrivals, usage = [], None
    for arrival, line in lines:
        event = parse_event(line)
        usage = event.get("usage") or usage
        if has_text(event):
            arrivals.append(arrival)
    if not usage or not arrivals:
        raise ServerError("it answered without text, or without its usage")
    return Reply(sent, arrivals, usage["prompt_tokens"], usage["completion_tokens"])


@asynccontextmanager
async def running(launch: Launch, log: Path) -> AsyncIterator[Server]:
    port, grpc_port = str(free_port(HOST)), str(free_port(HOST))
    command = [
        word.replace("{port}", port).replace("{grpc_port}", grpc_port) for word in launch.command
    ]
    with log.open("w") as output:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise ServerError(f"{command[0]} cannot be run: {error.strerror}") from None
    try:
        async with aiohttp.ClientSession(
            f"http://{HOST}:{port}",
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=ANSWER_SECONDS),
        ) as http:
            deadline = time.monotonic() + START_SECONDS
            while not await _is_healthy(http):
                if process.returncode is not None or time.monotonic() > deadline:
                    raise ServerError(f"it did not start; see {log}")
                await asyncio.sleep(0.25)
            yield Server(http, f"{HOST}:{grpc_port}")
    finally:
        await _stop(process)


async def _is_healthy(http: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientError):
        async with http.get("/health") as response:
            return response.ok
    return False


async def _stop(process: asyncio.subprocess.Process) -> None:
    """Ends its whole group, since the next server needs the device's memory."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, TimeoutError):
            os.killpg(process.pid, number)
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
