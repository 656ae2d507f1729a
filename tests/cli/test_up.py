"""The commands, as processes."""

import json
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
import typer
from typer.testing import CliRunner

from tests.support.processes import is_gone, run, triptych_up, wait_until
from triptych import Answer, Client, Tls, TriptychError
from triptych_cli.launch import child as child_module
from triptych_cli.launch.signals import ECHO_SECONDS
from triptych_cli.main import app


@pytest.mark.system
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_no_process(tiny, tmp_path, number):
    with triptych_up(tmp_path, "--model", tiny("llava")) as up:
        wait_until(lambda: len(up.children()) == 4)
        children = up.children()
        up.process.send_signal(number)
        assert up.process.wait(30) == (-number if number == signal.SIGKILL else 0)
    wait_until(lambda: all(map(is_gone, children)), seconds=20)


@pytest.mark.system
def test_replicas_status_restarts_and_a_second_ctrl_c(tiny, tmp_path, certificates, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_API_KEY", "secret")
    monkeypatch.setenv("TRIPTYCH_CA", str(certificates.ca))
    flags = ["--decoders=2", f"--tls-cert={certificates.cert}", f"--tls-key={certificates.key}"]
    with triptych_up(tmp_path, *flags, TRIPTYCH_MODEL=tiny("qwen3_vl")) as up:
        children = up.wait_until_ready().children()
        assert not re.search("warn|triton", up.log.read_text(), re.IGNORECASE)
        assert "--api-key" in run("status", "--gateway", up.address, "--api-key=wrong").stderr
        status = json.loads(run("status", "--json", TRIPTYCH_GATEWAY=up.address).stdout)
        assert [each["role"] for each in status["workers"]] == [
            "encoder",
            "prefill",
            *["decode"] * 2,
        ]
        table = run("status", "--gateway", up.address, COLUMNS="80").stdout
        assert table.count("healthy") == 4
        assert all(each["address"] in table for each in status["workers"])

        refused = run("ask", "--gateway", up.address, "--image", up.log, "What?")
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
        assert "not an image" in refused.stderr

        options = {"max_tokens": 300, "ignore_eos": True, "seed": 1}
        with Client(up.address, api_key="secret", tls=Tls(certificates.ca)) as client:
            expected, stream = client.generate("Hi", **options), client.stream("Hi", **options)
            beginning = [next(stream), next(stream)]
            for child in children:
                if child.cmdline()[-1] == "decode":
                    child.kill()
            assert Answer.join([*beginning, *stream]).text == expected.text
            assert up.log.read_text().count("ended with signal 9; restarting") == 2

            children = up.children()
            stream = client.stream("Hello", **options | {"max_tokens": 900})
            next(stream)
            for child in children:
                if child.cmdline()[-1] == "decode":
                    child.suspend()  # the answer cannot end, and only a kill ends the worker
            up.process.send_signal(signal.SIGINT)
            wait_until(lambda: "Stopping" in up.log.read_text())
            time.sleep(2 * ECHO_SECONDS)
            up.process.send_signal(signal.SIGINT)
            assert up.process.wait(20) == 128 + signal.SIGINT  # a drain would last 30 s
            assert all(map(is_gone, children))
            with pytest.raises(TriptychError, match="has stopped"):
                list(stream)


def test_a_service_that_keeps_dying_is_restarted_ever_more_slowly(monkeypatch):
    monkeypatch.setattr(child_module, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(child_module, "LONGEST_PAUSE_SECONDS", 0.05)
    child = child_module.Child("decode", "here", ["/bin/false"], {})
    news = [wait_until(child.keep_alive) for _ in range(5)]
    assert [each.split()[-2] for each in news] == ["0.01", "0.02", "0.04", "0.05", "0.05"]


def test_a_port_in_use_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("gateway", "--model", tiny("llava"), "--http-port=0", f"--grpc-port={port}")
    assert result.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr


def test_an_unknown_family_is_refused_with_the_list(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    result = run("up", "--model", tmp_path)
    assert result.returncode == 1
    assert "LLaVA-NeXT, Qwen2.5-VL, Qwen3-VL" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["up", "--block-size=0"], "--block-size"),
        (["up", "--topology=ed"], "--topology"),
        (["ask", "--image=missing.jpg", "Hi"], "missing.jpg"),
    ],
)
def test_a_bad_flag_is_named(arguments, cause):
    result = run(*arguments)
    assert result.returncode == 2
    assert cause in result.stderr


def commands_under(command, words=()):
    yield words, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands_under(child, (*words, word))


def test_help_shows_every_flag_whole_in_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    for words, command in commands_under(typer.main.get_command(app)):
        text = CliRunner().invoke(app, [*words, "--help"], terminal_width=80).output
        shown = set(re.findall(r"--[\w-]+", text))
        names = {name for each in command.params for name in [*each.opts, *each.secondary_opts]}
        assert {name for name in names if name.startswith("--")} - shown == set(), words
        assert "\N{HORIZONTAL ELLIPSIS}" not in text
        assert max(map(len, text.splitlines())) <= 80


def test_no_gateway():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run("ask", "--gateway", f"127.0.0.1:{closed.getsockname()[1]}", "Hi")
    assert result.returncode == 1
    assert "triptych up" in result.stderr


def test_the_client_imports_nothing_heavy():
    script = "import sys; from triptych import Client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "numpy", "PIL", "pydantic"} & set(modules)
