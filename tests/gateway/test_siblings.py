"""A gateway of several processes, on one pair of ports."""

import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import is_gone
from tests.support.stack import WORKERS, eventually, paused
from triptych import AsyncClient
from triptych.rpc.addresses import free_port
from triptych_cli.launch.signals import ECHO_SECONDS

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 0}
REQUESTS = 24  # each on a new connection, so that both processes get some


def listeners(process, port):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    return [
        each
        for each in family
        for connection in each.net_connections()
        if connection.status == "LISTEN" and connection.laddr.port == port
    ]


@asynccontextmanager
async def gateway_of_two(stack, *flags):
    ports = free_port("127.0.0.1"), free_port("127.0.0.1")
    command = [sys.executable, "-m", "triptych_cli", "gateway", f"--model={stack.model}"]
    command += [f"--{role}-addresses={getattr(stack, role).server.address}" for role in WORKERS]
    command += [f"--http-port={ports[0]}", f"--grpc-port={ports[1]}", "--gateway-workers=2", *flags]
    no_reuse = httpx.Limits(max_keepalive_connections=0)
    url = f"http://127.0.0.1:{ports[0]}"
    with subprocess.Popen(command) as process:  # noqa: ASYNC220
        try:
            await eventually(lambda: len(listeners(process, ports[1])) == 2, seconds=60)
            async with httpx.AsyncClient(
                base_url=url, limits=no_reuse, timeout=60, trust_env=False
            ) as http:
                yield process, http, ports, command
        finally:
            process.kill()


async def metric(http, name, **labels):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    [value] = [each.value for each in samples if (each.name, each.labels) == (name, labels)]
    return value


async def ask(http):
    return await http.post("/v1/chat/completions", json=CHAT)


@pytest.mark.system
async def test_limits_and_metrics_add_up_and_a_drain_loses_nothing(stack):
    expected = await stack.client.generate("Hi", max_tokens=3, temperature=0)
    limit = f"--max-queued-tokens={3 * expected.usage.prompt_tokens}"
    async with gateway_of_two(stack, limit) as (process, http, ports, command):
        for _ in range(REQUESTS):
            response = await ask(http)
            assert response.json()["choices"][0]["message"]["content"] == expected.text
        async with AsyncClient(f"127.0.0.1:{ports[1]}") as client:
            assert (await client.generate("Hi", max_tokens=3, temperature=0)).text == expected.text
        for _ in range(8):  # from either process
            assert await metric(http, "triptych_requests_total", code="OK") == REQUESTS + 1
            first_tokens = await metric(http, "triptych_time_to_first_token_seconds_count")
            assert first_tokens == REQUESTS + 1
            assert await metric(http, "triptych_healthy_workers", stage="decode") == 1

        second = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert (second.returncode, "cannot listen" in second.stderr) == (1, True)

        await stack.clear_caches()
        with paused(stack.prefill.device.thread):
            asking = []

            def all_are_refused_or_queued():
                queued = stack.prefill.describe().load.active_requests
                return queued == sum(not each.done() for each in asking)

            for _ in range(REQUESTS):
                asking.append(asyncio.create_task(ask(http)))
                await eventually(all_are_refused_or_queued)
            assert await metric(http, "triptych_active_requests", stage="gateway") == 3
            [child] = psutil.Process(process.pid).children()
            process.terminate()
            await asyncio.sleep(0.3)
        statuses = [response.status_code for response in await asyncio.gather(*asking)]
        assert statuses == [200] * 3 + [429] * (REQUESTS - 3)
        assert await asyncio.to_thread(process.wait, 30) == 0
        assert not child.is_running()


@pytest.mark.system
async def test_a_second_signal_ends_every_process_at_once(stack):
    async with gateway_of_two(stack, "--drain-seconds=600") as (process, http, _, _):
        [child] = psutil.Process(process.pid).children()
        with paused(stack.prefill.device.thread):
            asking = asyncio.create_task(ask(http))
            await eventually(lambda: stack.prefill.describe().load.active_requests)
            process.terminate()
            await asyncio.sleep(5 * ECHO_SECONDS)
            assert process.poll() is None
            process.terminate()
            assert await asyncio.to_thread(process.wait, 30) == 128 + signal.SIGTERM
            assert "has stopped" in (await asking).json()["error"]["message"]
        await eventually(lambda: is_gone(child))


@pytest.mark.system
async def test_the_gateway_ends_as_a_whole_when_one_process_dies(stack):
    async with gateway_of_two(stack) as (process, _, ports, _):
        [child] = psutil.Process(process.pid).children()
        child.kill()
        assert await asyncio.to_thread(process.wait, 30) == 1
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", ports[0]))
