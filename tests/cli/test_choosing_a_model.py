"""`--model` on the client commands."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from tests.cli.test_batch import request_line, results_in, text_of
from tests.support.adapters import lora_modules, save_language_adapter
from tests.support.pictures import photo
from tests.support.stack import beside
from triptych_cli.main import app

CAT = photo("chelsea", (56, 56))


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {
        name: save_language_adapter(tiny("qwen2_5_vl"), tmp_path_factory.mktemp(name), seed=seed)
        for seed, name in enumerate(["a", "b"], 40)
    }


@pytest.fixture
async def front(stack, adapters, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CAT.save("cat.png")
    async with beside(stack, lora_modules=lora_modules(adapters)) as front:
        yield front


async def command(front, line):
    arguments = [*line.split(), "--gateway", front.gateway.server.address]
    result = await asyncio.to_thread(CliRunner().invoke, app, arguments, env={"COLUMNS": "300"})
    assert isinstance(result.exception, SystemExit | None), repr(result.exception)
    return result


async def expected(front, model):
    options = {"images": [CAT], "model": model, "temperature": 0, "max_tokens": 8}
    return (await front.client.generate("What?", **options)).text


async def test_ask(front):
    result = await command(front, "ask -i cat.png What? --model a --max-tokens 8")
    assert result.stdout.split() == (await expected(front, "a")).split()


async def test_batch_never_mixes_two_models_in_one_output(front, tmp_path):
    line = "batch cat.png -o out.jsonl --prompt What? --max-tokens 8"
    assert (await command(front, f"{line} --model a")).exit_code == 0
    assert text_of(results_in(tmp_path / "out.jsonl")["cat.png"]) == await expected(front, "a")
    before = (tmp_path / "out.jsonl").read_text()
    for flags, cause in [
        ("--model b", "another adapter"),
        ("", "another adapter"),
        ("--model c", "'c' is not served"),
    ]:
        result = await command(front, f"{line} {flags}")
        assert (result.exit_code, cause in result.stderr) == (1, True), result.stderr
    assert (await command(front, f"{line} --model a")).exit_code == 0
    assert (tmp_path / "out.jsonl").read_text() == before


async def test_a_batch_files_lines_choose_and_are_asked_again_of_new_weights(
    stack, front, adapters, tmp_path
):
    lines = [request_line(name, model=name, temperature=0) for name in adapters]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))

    async def answers(front):
        assert (await command(front, "batch in.jsonl -o out.jsonl")).exit_code == 0
        return {name: text_of(each) for name, each in results_in(tmp_path / "out.jsonl").items()}

    first = await answers(front)
    assert first["a"] != first["b"]
    async with beside(
        stack, lora_modules=lora_modules(dict.fromkeys("ab", adapters["b"]))
    ) as other:
        assert await answers(other) == dict.fromkeys("ab", first["b"])


async def test_convert(front, tmp_path):
    await command(front, "convert cat.png -o out --model b --max-tokens 8")
    [line] = (tmp_path / "out/.triptych-convert.jsonl").read_text().splitlines()
    assert json.loads(line)["response"]["body"]["model"] == "b"
