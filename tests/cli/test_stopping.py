"""What becomes of answers under way when a stack is told to stop."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest

from tests.support.pictures import photo, saved
from tests.support.processes import is_gone, triptych_up, wait_until
from tests.support.stack import WORKERS, eventually, paused, serve, wait_for_workers
from triptych import Answer, AsyncClient, Client, TriptychError
from triptych.errors import Unavailable
from triptych.media.sandbox import script
from triptych.media.sandbox.process import ReaderProcess
from triptych.workers.worker import QUIET_SECONDS
from triptych_cli.launch.signals import HOLD_WAIT_SECONDS

LONG = {"max_tokens": 900, "ignore_eos": True, "temperature": 0}
SHORT = LONG | {"max_tokens": 8}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
COMPLETIONS = "/v1/chat/completions"


@contextmanager
def slow_picture():
    """A picture's URL, which keeps a request at the gateway until `release` is set."""
    asked, release = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.set()
            release.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(saved(photo()))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/"
            yield SimpleNamespace(url=url, asked=asked, release=release)
        finally:
            release.set()
            server.shutdown()


def is_draining(up):
    return "draining" in httpx.get(f"{up.url}/health", trust_env=False).text


@pytest.mark.system
def test_a_signal_to_every_process_lets_the_answers_finish(tiny, tmp_path):
    """As systemd sends it, with the echo that `timeout` adds."""
    flags = ["--topology=ep+d", "--allowed-media-hosts=127.0.0.1", "--fetch-timeout-seconds=100"]
    with (
        triptych_up(tmp_path, f"--model={tiny('llava')}", *flags) as up,
        Client(up.wait_until_ready().address) as client,
        ThreadPoolExecutor() as threads,
        slow_picture() as picture,
    ):
        children = up.children()
        expected = client.generate("What?", images=[photo()], cache_salt="apart", **SHORT)
        unstarted = threads.submit(client.generate, "What?", images=[picture.url], **SHORT)
        assert picture.asked.wait(30)
        stream = client.stream("Hi", **LONG | {"max_tokens": 100})
        beginning = next(stream)

        for process in [up.process, up.process, *children]:
            process.terminate()
        wait_until(lambda: is_draining(up))
        refused = httpx.post(up.url + COMPLETIONS, json=CHAT, trust_env=False)
        assert (refused.status_code, "is stopping" in refused.text) == (503, True)
        with pytest.raises(Unavailable, match="is stopping"):
            client.generate("Hi")
        assert len(Answer.join([beginning, *stream]).token_ids) == 100

        time.sleep(HOLD_WAIT_SECONDS + QUIET_SECONDS)  # by when a worker that drained would be gone
        assert all(worker.healthy for worker in client.status().workers)
        picture.release.set()
        assert unstarted.result().token_ids == expected.token_ids
        assert up.process.wait(30) == 0
    assert all(map(is_gone, children))


async def test_an_answer_that_outlasts_the_drain_never_looks_complete(stack):
    addresses = {f"{role}_addresses": [getattr(stack, role).server.address] for role in WORKERS}
    async with AsyncExitStack() as running:
        gateway = await running.enter_async_context(
            serve("gateway", stack.model, drain_seconds=0.2, **addresses)
        )
        async with (
            AsyncClient(gateway.server.address) as client,
            httpx.AsyncClient(base_url=gateway.url, timeout=60, trust_env=False) as http,
        ):
            await wait_for_workers(client, 3)
            lines = []

            async def stream_over_http():
                body = CHAT | LONG | {"stream": True}
                async with http.stream("POST", COMPLETIONS, json=body) as response:
                    async for line in response.aiter_lines():
                        lines.append(line)

            with paused(stack.decode.device.thread):
                asking = asyncio.gather(
                    client.generate("Hi", **LONG),
                    http.post(COMPLETIONS, json=CHAT | LONG),
                    stream_over_http(),
                    return_exceptions=True,
                )
                await eventually(lambda: stack.decode.describe().load.active_requests == 3)
                await running.aclose()
                over_grpc, whole, streamed = await asking
    assert isinstance(over_grpc, TriptychError)
    assert whole.status_code >= 500
    assert streamed is None
    *chunks, error = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert "has stopped" in error["error"]["message"]
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}


def test_a_reader_outlives_sigterm_but_not_its_service():
    reader = ReaderProcess()
    reader.wait_until_ready()
    reader._process.terminate()
    assert reader.call(abs, (-1,), 600) == 1
    script.send((time.sleep, (600,), 600), reader._stream)
    reader._stream.close()
    try:
        assert reader._process.wait(30) == 0
    finally:
        reader.kill()
