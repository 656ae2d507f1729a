"""grpcurl and the generated SDKs, against a live stack."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT, wait_until
from tests.support.stack import WORKERS, running_stack
from tests.support.tools import output, tool
from triptych import Client

PHOTOGRAPH = ROOT / "examples/astronaut.jpg"
QUESTION = "What is this?"


@pytest.fixture(scope="module")
def expected(smolvlm):
    with Client(smolvlm.address) as client:
        options = {"detail": "low", "temperature": 0, "max_tokens": 64}
        answer = client.generate(QUESTION, images=[PHOTOGRAPH], **options)
    assert len(answer.token_ids) > 3
    return answer.text


def make(target):
    output("make", "--assume-old=install", f"VENV={sys.prefix}", target)


def test_the_grpcurl_page(smolvlm, expected):
    page = (ROOT / "docs/contributing/grpcurl.md").read_text()
    script = "\n".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    path = os.pathsep.join(
        [*(str(Path(tool(name)).parent) for name in ("grpcurl", "jq")), os.defpath]
    )
    printed = output(
        "bash",
        "-euo",
        "pipefail",
        "-c",
        script,
        env={"PATH": path, "TRIPTYCH_GATEWAY": smolvlm.address},
    )
    *_, by_hand, generated = printed.splitlines()
    assert by_hand == generated
    assert expected.startswith(json.loads(by_hand))
    assert "triptych.v1.EncoderService" in printed
    with Client(smolvlm.address) as client:
        wait_until(lambda: not any(each.info.load.leases for each in client.status().workers), 10)


def test_the_python_sdk(smolvlm, expected):
    make("sdk-python")
    environment = os.environ | {"PYTHONPATH": "sdk/python/gen"}
    origin = output(sys.executable, "-c", "import triptych; print(triptych)", env=environment)
    assert "sdk/python/gen" in origin
    example = [sys.executable, "sdk/python/example.py", smolvlm.address, PHOTOGRAPH, QUESTION]
    assert output(*example, env=environment) == expected + "\n"


def test_the_typescript_sdk(smolvlm, expected):
    npm = [tool("npm"), "--silent", "--prefix=sdk/typescript", "run"]
    make("sdk-typescript")
    output(*npm, "check")
    assert output(*npm, "example", "--", smolvlm.address, PHOTOGRAPH, QUESTION) == expected + "\n"


@pytest.mark.system
@pytest.mark.xdist_group("smolvlm")  # as are the other tests that generate the SDKs
async def test_the_examples_send_the_key(stack):
    shared = {role: getattr(stack, role) for role in WORKERS}
    make("sdk-python"), make("sdk-typescript")
    async with running_stack(stack.model, running=shared, api_key="secret") as guarded:
        options = {"detail": "low", "temperature": 0, "max_tokens": 64}
        answer = await guarded.client.generate(QUESTION, images=[PHOTOGRAPH], **options)
        environment = os.environ | {"PYTHONPATH": "sdk/python/gen", "TRIPTYCH_API_KEY": "secret"}
        npm = [tool("npm"), "--silent", "--prefix=sdk/typescript", "run", "example", "--"]
        for example in (npm, [sys.executable, "sdk/python/example.py"]):
            command = [*example, guarded.gateway.server.address, PHOTOGRAPH, QUESTION]
            printed = await asyncio.to_thread(output, *command, env=environment)
            assert printed.split() == answer.text.split()


def test_the_go_sdk_is_generated():
    tool("protoc-gen-go"), tool("protoc-gen-go-grpc")
    make("sdk-go")
    source = (ROOT / "sdk/go/gen/triptych/v1/gateway_grpc.pb.go").read_text()
    assert "func NewGatewayServiceClient" in source
