"""`ask`, `chat` and `encode`, against a stack in this process."""

import asyncio
import socket

import pytest

from tests.support.documents import rendered, text_pdf
from tests.support.pictures import data_url, photo
from tests.support.processes import run
from triptych import message

CAT, CUP = photo("chelsea"), photo("coffee")
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture
def command(stack, tmp_path):
    CAT.save(tmp_path / "a cat.png")

    async def invoke(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        gateway = {"TRIPTYCH_GATEWAY": stack.gateway.server.address}
        with (tmp_path / "stdin").open() as file:
            return await asyncio.to_thread(run, *arguments, cwd=tmp_path, stdin=file, **gateway)

    return invoke


async def test_ask_takes_files_urls_embeddings_and_standard_input(stack, command, tmp_path):
    messages = [message("system", "Be brief."), message("user", "Which 猫?", [CAT, CUP])]
    expected = (await stack.client.generate(messages, **GREEDY)).text.split()
    assert (await command("encode", "a cat.png", "-o", "cat.safetensors")).returncode == 0
    for arguments, stdin in [
        (["-i", "cat.safetensors"], "Which 猫?\r\n".encode("utf-16")),
        (["-i", "-", "Which 猫?"], (tmp_path / "a cat.png").read_bytes()),
    ]:
        common = ["-i", data_url(CUP), "--max-tokens=12", "--system=Be brief."]
        result = await command("ask", *arguments, *common, stdin=stdin)
        assert result.stdout.split() == expected, result.stderr


async def test_ask_reads_some_pages_of_a_pdf_at_a_chosen_resolution(stack, command):
    pdf = text_pdf("One", "Two", "Three")
    expected = await stack.client.generate(
        "What?", images=rendered(pdf)[1:], mm_processor_kwargs={"max_pixels": 5000}, **GREEDY
    )
    flags = ["--pages=2-3", '--mm-processor-kwargs={"max_pixels": 5000}', "--max-tokens=12"]
    result = await command("ask", "--file=-", *flags, "--timings", "What?", stdin=pdf)
    assert result.stdout.split() == expected.text.split(), result.stderr
    assert f"{expected.usage.prompt_tokens} tokens" in result.stderr


async def test_chat_remembers_and_outlives_a_bad_turn(stack, command):
    history = [message("user", "What is it?", [CAT])]
    first = (await stack.client.generate(history, **GREEDY)).text
    history += [message("assistant", first.strip()), message("user", "Sure?")]
    second = (await stack.client.generate(history, **GREEDY)).text
    fresh = (await stack.client.generate("Sure?", **GREEDY)).text
    lines = [
        "/image a cat.png",
        "What is it?",
        "/image stdin",
        "This?",
        "",
        "Sure?",
        "/reset",
        "Sure?",
    ]
    result = await command("chat", "--max-tokens=12", stdin="\n".join(lines).encode())
    assert result.stdout.split() == f"{first} {second} {fresh}".split()
    assert "not an image" in result.stderr


async def test_cache_clear(stack, command):
    await stack.client.generate("Hi", images=[CAT], max_tokens=2)
    assert "3 workers" in (await command("cache", "clear")).stdout
    assert (await stack.client.generate("Hi", images=[CAT], max_tokens=2)).usage.cached_tokens == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ask"], "give a question"),
        (["ask", "-i", "-"], "not more"),
        (["encode", "a cat.png", "-o", "./a cat.png"], "overwrite"),
    ],
)
async def test_mistakes_are_named(command, arguments, cause):
    result = await command(*arguments)
    assert (result.returncode, cause in result.stderr) == (2, True)


@pytest.mark.parametrize("kind", ["port", "file"])
def test_a_missing_gateway_is_told_from_a_tls_problem(tmp_path, kind):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it refuses connections
        port = closed.getsockname()[1]
        address = f"127.0.0.1:{port}" if kind == "port" else f"unix:{tmp_path}/none"
        assert f"no gateway answers at {address}" in run("status", "--gateway", address).stderr


async def test_a_failed_handshake_points_to_the_tls_flags(command):
    assert "For TLS, see --ca" in (await command("status", "--tls")).stderr
