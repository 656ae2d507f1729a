"""What has been released keeps working: its names, and the files that users stored with it.

tests/stored holds files that commit 4743f73 wrote. The last release runs from the git history.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import clips, surface
from tests.support.stack import running_stack
from triptych.settings import DecodeSettings, GatewaySettings

STORED = Path(__file__).with_name("stored")
PICTURE = STORED / "picture.png"
QUESTION = {"prompt": "What is this?", "temperature": 0, "max_tokens": 12}
STORED_UNITS = {"smolvlm": 10, "qwen2_5_vl": 1}  # tiles, or the whole image
# Each is in CHANGELOG.md.
SAMPLER_FLAG = ["TRIPTYCH_SGLANG_SAMPLER", "choice=native", "choice=triptych", "default=triptych"]
CHANGED = {
    "triptych batch --max-concurrency default=1024",
    "triptych_cli.supervisor.UpSettings.sglang_sampler",
    *(
        f"triptych {command} {flag}"
        for command in ("up", "prefill", "decode", "worker")
        for flag in ["--backend default=hf", *(f"--sglang-sampler {each}" for each in SAMPLER_FLAG)]
    ),
    *(
        f"triptych {command} --{no}separate-reasoning default=False"
        for command in ("up", "gateway")
        for no in ("", "no-")
    ),
    "compose SGLANG_DECODE_KV_FRACTION",
    "compose SGLANG_PREFILL_KV_FRACTION",
    "compose TRIPTYCH_SGLANG_SAMPLER",
}
EMBED_AND_ASK = """
import asyncio, json, pathlib, sys
from tests.support.stack import running_stack

async def main(model, folder, question):
    answers = {}
    async with running_stack(model, embedding_store=folder / "store") as stack:
        for kind, option in [("video", "videos"), ("audio", "audios")]:
            file = folder / f"{kind}.safetensors"
            file.write_bytes(await getattr(stack.client, f"embed_{kind}")(folder / kind))
            answer = await stack.client.generate(**{option: [file]}, **question)
            answers[option] = answer.token_ids
    print(json.dumps(answers))

asyncio.run(main(sys.argv[1], pathlib.Path(sys.argv[2]), json.loads(sys.argv[3])))
"""


async def printed_by_the_last_release(released, *arguments):
    """It runs beside its own tests/support."""
    root = Path(released["PYTHONPATH"].split(os.pathsep)[0]).parent
    environment = os.environ | {"PYTHONPATH": f"{root}{os.pathsep}{released['PYTHONPATH']}"}
    command = [sys.executable, *map(str, arguments)]
    return json.loads(
        await asyncio.to_thread(subprocess.check_output, command, cwd=root, env=environment)
    )


async def test_no_flag_variable_python_name_route_or_metric_has_gone_or_changed(stack, released):
    before = await printed_by_the_last_release(released, "-P", surface.__file__, stack.model)
    assert len(before) > 1000
    assert set(before) - set(await surface.describe(stack)) == CHANGED


async def test_video_and_audio_that_the_last_release_stored(tiny, tmp_path, released):
    model = tiny("gemma4")
    (tmp_path / "video").write_bytes(clips.video())
    (tmp_path / "audio").write_bytes(clips.audio())
    answers = await printed_by_the_last_release(
        released, "-c", EMBED_AND_ASK, model, tmp_path, json.dumps(QUESTION)
    )
    async with running_stack(model, embedding_store=tmp_path / "store") as stack:
        for kind, option in [("video", "videos"), ("audio", "audios")]:
            for file in (f"{kind}.safetensors", kind):
                answer = await stack.client.generate(**{option: [tmp_path / file]}, **QUESTION)
                assert answer.token_ids == answers[option]
        assert stack.encoder.describe().load.tiles_encoded == 0


def test_repeated_flags_keep_their_variables(monkeypatch):
    """The settings read these themselves, so the commands do not list them."""
    monkeypatch.setenv("TRIPTYCH_SERVED_MODEL_NAME", "one 'and two'")
    monkeypatch.setenv("TRIPTYCH_SGLANG_ARG", "tp_size=2")
    assert GatewaySettings().served_model_name == ("one", "and two")
    assert DecodeSettings().sglang_arg == ("tp_size=2",)


def released_answer(family):
    return json.loads((STORED / family / "answer.json").read_text())


@pytest.mark.parametrize("family", STORED_UNITS)
async def test_a_released_embedding_file_gives_the_answer_that_it_gave(family):
    file = STORED / family / "embeddings.safetensors"
    async with running_stack(str(STORED / family / "model")) as stack:
        answer = await stack.client.generate(images=[file], **QUESTION)
        assert stack.encoder.describe().load.tiles_encoded == 0
    assert answer.token_ids == released_answer(family)


@pytest.mark.parametrize("family", STORED_UNITS)
async def test_a_released_store_still_hits(tmp_path, family):
    store = shutil.copytree(STORED / family / "store", tmp_path / "store")
    async with running_stack(str(STORED / family / "model"), embedding_store=store) as stack:
        answer = await stack.client.generate(images=[PICTURE], **QUESTION)
        load = stack.encoder.describe().load
    assert (load.tiles_encoded, load.store_hits) == (0, STORED_UNITS[family])
    assert answer.token_ids == released_answer(family)
