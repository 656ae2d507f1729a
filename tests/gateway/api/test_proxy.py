"""Clients and commands behind the real nginx, whose timeout is scaled down with our keep-alives."""

import asyncio
import json

import anthropic
import httpx
import openai
import pytest
from typer.testing import CliRunner

from tests.support.nginx import DOCUMENTED, nginx
from tests.support.pictures import photo, saved
from tests.support.stack import crash, eventually, paused, running_stack
from triptych import AsyncClient, TriptychError
from triptych_cli.main import app
from triptych_gateway.api import keep_alive
from triptych_gateway.inputs.preparer import Preparer

PROXY_SECONDS = 2
HI = [{"role": "user", "content": "Hi"}]
CHAT = {"messages": HI, "max_tokens": 4, "temperature": 0}


@pytest.fixture
def proxy(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_SECONDS", PROXY_SECONDS / 8)
    with nginx(
        tmp_path, stack.gateway.url, settings=f"proxy_read_timeout {PROXY_SECONDS}s;"
    ) as url:
        yield url


async def command(*arguments):
    arguments = list(map(str, arguments))
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, env={"COLUMNS": "300"})


async def held_up(worker, work, count=1):
    """The work's results, after they have been queued for longer than the proxy would wait."""
    with paused(worker.device.thread):
        running = asyncio.gather(*work)
        await eventually(lambda: worker.describe().load.active_requests == count)
        await asyncio.sleep(PROXY_SECONDS * 1.2)
    return await running


async def post(url, body, **options):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        return await http.post(f"{url}/v1/chat/completions", json=body, **options)


@pytest.mark.parametrize("stage", ["prefill", "decode"])
async def test_no_stream_times_out(stack, proxy, stage):
    expected = (await stack.client.generate("Hi", max_tokens=4, temperature=0)).text
    sdk = openai.AsyncOpenAI(base_url=f"{proxy}/v1", api_key="none", max_retries=0)
    claude = anthropic.AsyncAnthropic(base_url=proxy, api_key="none", max_retries=0)
    model, salted = stack.model, lambda salt: {"temperature": 0, "cache_salt": salt}

    async def chat():
        options = {"max_tokens": 4, "stream": True, "extra_body": salted("chat")}
        chunks = await sdk.chat.completions.create(model=model, messages=HI, **options)
        return "".join([each.choices[0].delta.content or "" async for each in chunks])

    async def responses():
        options = {"max_output_tokens": 4, "extra_body": salted("responses")}
        async with sdk.responses.stream(model=model, input="Hi", **options) as events:
            return "".join(
                [each.delta async for each in events if each.type.endswith("text.delta")]
            )

    async def messages():
        options = {"max_tokens": 4, "extra_body": salted("messages")}
        async with claude.messages.stream(model=model, messages=HI, **options) as events:
            return await events.get_final_text()

    async def ours():
        async with AsyncClient(proxy) as client:
            return (await client.generate("Hi", max_tokens=4, **salted("ours"))).text

    async with sdk, claude:
        work = [chat(), responses(), messages(), ours()]
        assert await held_up(getattr(stack, stage), work, count=4) == [expected] * 4


async def test_a_whole_answer_keeps_its_status_and_so_needs_the_proxys_patience(stack, proxy):
    with paused(stack.prefill.device.thread):
        assert (await post(proxy, CHAT)).status_code == 504


async def test_a_slow_refusal_still_has_its_status(stack, proxy, monkeypatch):
    prepare = Preparer.prepare

    async def slowly(*arguments):
        await asyncio.sleep(keep_alive.KEEP_ALIVE_SECONDS * 1.2)
        return await prepare(*arguments)

    monkeypatch.setattr(Preparer, "prepare", slowly)
    monkeypatch.setattr(keep_alive, "MOST_QUIET_PERIODS", 7)
    assert (await post(proxy, CHAT | {"stream": True, "temperature": -1})).status_code == 400


async def test_a_failure_after_a_keep_alive_is_never_an_answer(stack, monkeypatch):
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_SECONDS", 0.05)
    async with running_stack(stack.model, gateway={"recovery_seconds": 0}) as ours:
        url = ours.gateway.url
        async with AsyncClient(url) as client:
            with paused(ours.prefill.device.thread):
                running = asyncio.gather(
                    post(url, CHAT | {"stream": True}),
                    post(url, CHAT, headers={"x-triptych-keep-alive": "1"}),
                    client.generate("Hi", request_id="mine"),
                    return_exceptions=True,
                )
                await eventually(lambda: ours.prefill.describe().load.active_requests == 3)
                await asyncio.sleep(0.5)
                await crash(ours.prefill)
                streamed, whole, error = await running
    *fillers, failure, end = streamed.text.strip().split("\n\n")
    assert (set(fillers), end) == ({": keep-alive"}, "data: [DONE]")
    assert json.loads(failure.removeprefix("data: "))["error"]["code"] == "unavailable"
    assert (whole.status_code, whole.json()["status"]) == (202, 503)
    assert (type(error).__name__, error.request_id) == ("Unavailable", "mine")


async def test_every_command_takes_the_proxys_url(stack, proxy, tmp_path):
    photo().save(image := tmp_path / "photo.png")
    expected = await stack.client.generate("What?", images=[image], max_tokens=8, temperature=0)
    embeddings, gateway = tmp_path / "photo.safetensors", f"--gateway={proxy}/v1"
    await stack.clear_caches()
    [encoded] = await held_up(stack.encoder, [command("encode", image, "-o", embeddings, gateway)])
    assert encoded.exit_code == 0, encoded.exception
    asked = await command("ask", "-i", embeddings, "--max-tokens=8", gateway, "What?")
    assert asked.stdout.split() == expected.text.split()
    for arguments, said in [
        (["status", gateway], "ready"),
        (["doctor", gateway], "GB/s"),
        (["cache", "clear", gateway], "3 workers"),
        (["health", proxy], "is ready"),
    ]:
        assert said in (await command(*arguments)).stdout
    wrong_path = (await command("status", f"--gateway={proxy}x")).exception
    assert isinstance(wrong_path, TriptychError)
    assert "in the gateway's place, with HTTP 404" in str(wrong_path)


async def test_a_slow_batch_sends_each_file_once(stack, proxy, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in ("coffee", "rocket"):
        photo(name).save(folder / f"{name}.png")
    flags = ["-o", output := tmp_path / "out.jsonl", "--max-tokens=4", f"--gateway={proxy}"]
    [result] = await held_up(stack.prefill, [command("batch", folder, *flags)], count=2)
    assert result.exit_code == 0, result.stderr
    assert "sent again" not in result.stderr
    for line in map(json.loads, output.read_text().splitlines()):
        response = line["response"]
        assert response["status_code"] == 200
        assert response["body"]["id"] == f"chatcmpl-{response['request_id']}"


async def test_a_proxys_limit_is_named_and_the_documented_proxy_has_none(stack, tmp_path):
    (large := tmp_path / "large.png").write_bytes(saved(photo()) + bytes(2_700_000))
    flags = ["batch", large, "-o", output := tmp_path / "out.jsonl", "--max-tokens=4"]
    with nginx(tmp_path, stack.gateway.url) as url:
        refused = await command(*flags, f"--gateway={url}")
        asked = await command("ask", "-i", large, f"--gateway={url}", "What?")
    assert refused.exit_code == 3
    assert "3.6 MB (HTTP 413); raise its limit, which in nginx is client_max" in refused.stderr
    assert "client_max_body_size" in str(asked.exception)
    assert "<html>" not in output.read_text()
    with nginx(tmp_path, stack.gateway.url, DOCUMENTED) as url:
        assert (await command(*flags, f"--gateway={url}")).exit_code == 0
