"""SmolVLM-256M through `triptych up`: four real processes."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.pictures import photo
from tests.support.processes import ROOT, run
from tests.support.reference import reference_for
from triptych import Client, message
from triptych.settings import DEFAULT_MODEL

ONE_TILE = {"do_image_splitting": False}


@pytest.mark.timeout(900)  # `up` gives the encoder a low priority, and other tests may be running
def test_parity_on_photographs(smolvlm):
    cat, rocket = photo("chelsea", None), photo("rocket", None)
    strip = photo("coffee", None).crop((0, 100, 600, 240))  # four tiles and the overview
    follow_up = [
        message("user", "What animal is this?", [cat], detail="low"),
        message("assistant", "A cat."),
        message("user", "And what is in this one?", [rocket], detail="low"),
    ]
    cases = [
        ([message("user", "Describe this image.", [strip])], {}),
        ([message("user", "Describe this image.", [cat], detail="low")], ONE_TILE),
        (follow_up, ONE_TILE),
        ([message("user", "Write a short history of Rome.")], {}),
    ]
    with Client(smolvlm.address) as client, ThreadPoolExecutor(len(cases)) as pool:
        client.clear_caches()
        before = client.status().workers[0].info.load.tiles_encoded
        answers = list(
            pool.map(lambda c: client.generate(c[0], temperature=0, max_tokens=32), cases)
        )
        assert client.status().workers[0].info.load.tiles_encoded == before + 5 + 1 + 1
    for answer, (messages, options) in zip(answers, cases, strict=True):
        reference_for(DEFAULT_MODEL).assert_parity(answer, messages, 32, options)
    assert "cat" in answers[1].text


def test_ask(smolvlm):
    arguments = ["--gateway", smolvlm.address, "--detail=low", "--max-tokens=20", "--timings"]
    result = run(
        "ask", *arguments, "--image", ROOT / "examples/astronaut.jpg", "What is she wearing?"
    )
    assert "orange" in result.stdout
    assert all(stage in result.stderr for stage in ("prepare", "encode", "prefill", "decode"))


def test_the_gateway_loads_no_torch_and_all_listens_on_loopback(smolvlm):
    children = {child.cmdline()[-1]: child for child in smolvlm.children()}
    assert children.keys() == {"gateway", "encoder", "prefill", "decode"}
    for role, child in children.items():
        has_torch = any("libtorch" in region.path for region in child.memory_maps())
        assert has_torch == (role != "gateway")
        listening = [each for each in child.net_connections() if each.status == psutil.CONN_LISTEN]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}
