"""--embedding-store."""

import errno
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from tests.support.checkpoints import case, twin_of
from tests.support.pictures import photo
from tests.support.processes import wait_until
from tests.support.reference import reference_for
from tests.support.stack import eventually, running_stack
from triptych import message
from triptych_encoder.store import EmbeddingStore

MODEL, SHAPE = "f" * 32, (4, 64)
TWIN, SAMPLED = "e" * 32, "a" * 32
RELEASED = Path(__file__).parents[1] / "stored"
CAT = [message("user", "What?", [photo("chelsea", (96, 96))])]
WRITER = """
import os, pathlib, signal, sys, torch
from triptych_encoder.store import EmbeddingStore

def half_then_die(path, content):
    with open(path, "wb") as file:
        file.write(content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

store, first = EmbeddingStore(pathlib.Path(sys.argv[1]), 20_000, "f" * 32), int(sys.argv[2])
print(flush=True), input()
for number in range(first, first + 100):
    if number == first + 99:
        pathlib.Path.write_bytes = half_then_die
    store.write(bytes([number] * 32), torch.full((4, 64), float(number)))
"""


def key(number):
    return bytes([number] * 32)


def rows(number):
    return torch.full(SHAPE, float(number))


def files(folder):
    return sorted(folder.glob("v1-*.safetensors"))


async def ask(model, folder, **options):
    """On a stack of its own. Returns the tiles that it encoded and the store's hits."""
    async with running_stack(model, embedding_store=folder, **options) as stack:
        answer = await stack.client.generate(CAT, temperature=0, max_tokens=12)
        await writes_finished(stack)
        load = stack.encoder.describe().load
    reference_for(model).assert_parity(answer, CAT, 12)
    return load.tiles_encoded, load.store_hits


async def writes_finished(stack):
    done = stack.encoder.stages[0]._store._writer.submit(lambda: None)
    await eventually(done.done)


@pytest.mark.parametrize(
    ("family", "units"), [("smolvlm", 10), ("qwen3_vl", 1), case("mistral3", 1)]
)
async def test_a_hit_after_a_restart_and_a_miss_for_damage_or_other_weights(
    tiny, tmp_path, family, units
):
    assert await ask(tiny(family), tmp_path) == (units, 0)
    assert await ask(tiny(family), tmp_path) == (0, units)
    damaged = bytearray(files(tmp_path)[0].read_bytes())
    damaged[-100] ^= 1
    files(tmp_path)[0].write_bytes(damaged)
    assert await ask(tiny(family), tmp_path) == (1, units - 1)
    assert await ask(tiny(family, 1), tmp_path) == (units, 0)
    async with running_stack(tiny(family), embedding_store=tmp_path) as stack:
        await stack.client.clear_caches()
    assert len(files(tmp_path)) == units  # the other model's


async def test_weights_that_differ_only_past_4_kib_miss_new_and_released_files(tmp_path):
    model = str(RELEASED / "smolvlm/model")
    twin = twin_of(model, tmp_path / "twin")
    store = shutil.copytree(RELEASED / "smolvlm/store", tmp_path / "store")
    questions = [
        [message("user", "What?", [picture])]
        for picture in (RELEASED / "picture.png", photo("coffee", (96, 96)))
    ]
    for checkpoint, released_hits in [(model, 10), (twin, 0)]:
        async with running_stack(checkpoint, topology="epd", embedding_store=store) as stack:
            for messages in questions:
                answer = await stack.client.generate(messages, temperature=0, max_tokens=12)
                reference_for(checkpoint).assert_parity(answer, messages, 12)
            await writes_finished(stack)
            load = stack.encoder.describe().load
        assert (load.tiles_encoded, load.store_hits) == (20 - released_hits, released_hits)


def test_released_files_stay_with_the_first_model_to_open_them(tmp_path):
    EmbeddingStore(tmp_path, 10**6, SAMPLED).write(key(1), rows(1))
    for _ in ("start", "restart"):
        heir, twin = (EmbeddingStore(tmp_path, 10**6, each, SAMPLED) for each in (MODEL, TWIN))
        assert twin.read(key(1), SHAPE) is None
        twin.clear()
        assert torch.equal(heir.read(key(1), SHAPE), rows(1))
    heir.write(key(2), rows(2))
    assert EmbeddingStore(tmp_path, 10**6, SAMPLED).read(key(2), SHAPE) is None
    heir.clear()
    assert files(tmp_path) == []


def test_released_files_hit_in_a_store_that_cannot_be_written(tmp_path):
    EmbeddingStore(tmp_path, 10**6, SAMPLED).write(key(1), rows(1))
    (tmp_path / "triptych.partial").mkdir()  # permissions would not stop root
    store = EmbeddingStore(tmp_path, 10**6, MODEL, SAMPLED)
    assert list(tmp_path.glob("triptych.heir-*")) == []
    assert torch.equal(store.read(key(1), SHAPE), rows(1))


async def test_a_full_disk_fails_no_request(tiny, tmp_path, monkeypatch, caplog):
    def full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = tiny("smolvlm")
    monkeypatch.setattr(Path, "write_bytes", full)
    assert await ask(model, tmp_path) == (10, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["triptych.ledger"]
    assert caplog.text.count("takes no writes") == 1


def test_format_version_1_opens(tmp_path):
    name, values = f"v1-{MODEL}-{'07' * 32}.safetensors", torch.randn(SHAPE)
    digest = hashlib.sha256(f"{name} torch.float32".encode() + values.numpy().tobytes()).digest()
    checksum = torch.tensor(list(digest), dtype=torch.uint8)
    (tmp_path / name).write_bytes(save({"rows": values, "checksum": checksum}))
    assert torch.equal(EmbeddingStore(tmp_path, 10**6, MODEL).read(key(7), SHAPE), values)


@pytest.mark.parametrize("kind", ["empty", "cut", "text", "foreign", "another key's", "a pipe"])
def test_a_wrong_file_is_a_miss(tmp_path, kind):
    store = EmbeddingStore(tmp_path, 10**6, MODEL)
    store.write(key(1), rows(1))
    store.write(key(2), rows(2).bfloat16())
    ours, other = files(tmp_path)
    contents = {"empty": b"", "cut": ours.read_bytes()[:-1], "text": b"version https://git-lfs"}
    contents |= {"foreign": save({"weight": rows(1)}), "another key's": other.read_bytes()}
    ours.unlink()
    ours.write_bytes(contents[kind]) if kind in contents else os.mkfifo(ours)
    assert store.read(key(1), SHAPE) is None
    assert store.read(key(2), (2, 128)) is None
    assert torch.equal(store.read(key(2), SHAPE), rows(2).bfloat16())


def test_the_least_recently_used_go_and_a_strangers_files_stay(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(50_000))
    store = EmbeddingStore(tmp_path, 6000, MODEL)
    for number in range(12):
        store.write(key(number), rows(number))
        os.utime(files(tmp_path)[-1], (number, number))
        assert store.read(key(0), SHAPE) is not None
        assert sum(path.stat().st_size for path in files(tmp_path)) <= 6000
    assert store.read(key(1), SHAPE) is None
    assert (tmp_path / "model.safetensors").exists()


def test_two_processes_write_at_once_and_each_is_killed_in_mid_write(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", WRITER, tmp_path]
    writers = [subprocess.Popen([*command, str(first)], **pipes) for first in (0, 100)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    wait_until(lambda: all(writer.poll() == -9 for writer in writers))
    assert (tmp_path / "triptych.partial").exists()
    assert 10_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 20_020

    store = EmbeddingStore(tmp_path, 20_000, MODEL)
    found = {number: store.read(key(number), SHAPE) for number in range(200)}
    found = {number: each for number, each in found.items() if each is not None}
    assert len(found) == len(files(tmp_path))
    assert all(torch.equal(each, rows(number)) for number, each in found.items())
    store.write(key(99), rows(99))
    assert torch.equal(store.read(key(99), SHAPE), rows(99))
    assert not (tmp_path / "triptych.partial").exists()
