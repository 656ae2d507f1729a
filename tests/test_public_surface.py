"""What has been released keeps working: its names, and the files that users stored with it.

tests/released holds a snapshot of commit 4743f73. Add to it, and never change or remove a line.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import surface
from tests.support.stack import running_stack
from triptych.settings import DecodeSettings, GatewaySettings

RELEASED = Path(__file__).with_name("released")
PICTURE = RELEASED / "picture.png"
QUESTION = {"prompt": "What is this?", "temperature": 0, "max_tokens": 12}
STORED_UNITS = {"smolvlm": 10, "qwen2_5_vl": 1}  # tiles, or the whole image
RAISED_LIMITS = ("--max-request-bytes", "--max-queued-bytes", "--max-redirects", "--drain-seconds")
# Unless they are set, these follow the GPU's free memory, and the pool that it gives.
SELF_SIZED = ("--kv-memory-fraction default=0.2", "--max-queued-tokens default=65536")


def released(kind):
    return set((RELEASED / f"{kind}.txt").read_text().splitlines())


def is_raised_limit(line, present):
    """A limit whose default has been raised still takes every request that it took."""
    flag, _, default = line.partition(" default=")
    if flag.rpartition(" ")[2] not in RAISED_LIMITS:
        return False
    [now] = [each for each in present if each.startswith(f"{flag} default=")]
    return int(now.partition("=")[2]) > int(default)


@pytest.mark.parametrize("kind", ["flags", "variables", "python_names"])
def test_no_name_has_gone_or_changed(kind):
    present = set(getattr(surface, kind)())
    changed = {line for line in released(kind) - present if not line.endswith(SELF_SIZED)}
    assert {line for line in changed if not is_raised_limit(line, present)} == set()


def test_repeated_flags_keep_their_variables(monkeypatch):
    """The settings read these themselves, so the commands do not list them."""
    monkeypatch.setenv("TRIPTYCH_SERVED_MODEL_NAME", "one 'and two'")
    monkeypatch.setenv("TRIPTYCH_SGLANG_ARG", "tp_size=2")
    assert GatewaySettings().served_model_name == ("one", "and two")
    assert DecodeSettings().sglang_arg == ("tp_size=2",)


async def test_no_route_has_gone_or_changed(stack):
    assert released("routes") - set(await surface.routes(stack, released("routes"))) == set()


async def test_no_metric_has_gone_or_changed(stack):
    assert released("metrics") - set(await surface.metrics(stack)) == set()


def released_answer(family):
    return json.loads((RELEASED / family / "answer.json").read_text())


@pytest.mark.parametrize("family", STORED_UNITS)
async def test_a_released_embedding_file_gives_the_answer_that_it_gave(family):
    file = RELEASED / family / "embeddings.safetensors"
    async with running_stack(str(RELEASED / family / "model")) as stack:
        answer = await stack.client.generate(images=[file], **QUESTION)
        assert stack.encoder.describe().load.tiles_encoded == 0
    assert answer.token_ids == released_answer(family)


@pytest.mark.parametrize("family", STORED_UNITS)
async def test_a_released_store_still_hits(tmp_path, family):
    store = shutil.copytree(RELEASED / family / "store", tmp_path / "store")
    async with running_stack(str(RELEASED / family / "model"), embedding_store=store) as stack:
        answer = await stack.client.generate(images=[PICTURE], **QUESTION)
        load = stack.encoder.describe().load
    assert (load.tiles_encoded, load.store_hits) == (0, STORED_UNITS[family])
    assert answer.token_ids == released_answer(family)
