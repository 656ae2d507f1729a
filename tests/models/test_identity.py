"""Checkpoints that differ anywhere in their weights are told apart, wherever two of them meet."""

import asyncio
import os
import random
import shutil
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from tests.support.by_hand import ByHand
from tests.support.checkpoints import twin_of
from tests.support.pictures import photo
from tests.support.stack import WORKERS, eventually, fleet, refused, running_stack, serve
from triptych import TriptychError, message
from triptych.models import digests
from triptych.models.checkpoint import Checkpoint
from triptych.models.digests import PIECE_BYTES, digest_whole_weights
from triptych_gateway.fleet.model_check import ModelCheck

PICTURE = photo("chelsea")
CAT = [message("user", "What is this?", [PICTURE])]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
async def twin_stack(shared_stack, tmp_path_factory):
    twin = twin_of(shared_stack.model, tmp_path_factory.mktemp("twin") / "model")
    async with running_stack(twin) as stack:
        ours, theirs = stack.decode.model, shared_stack.decode.model
        assert ours.fingerprint == theirs.fingerprint
        assert ours.whole_weights_digest != theirs.whole_weights_digest
        yield stack


async def test_a_twin_refuses_the_embedding_file(stack, twin_stack):
    file = await stack.client.embed(PICTURE)
    with pytest.raises(TriptychError, match="other weights") as raised:
        await twin_stack.client.generate("Hi", images=[file], **GREEDY)
    assert raised.value.code == "INVALID_ARGUMENT"


async def test_a_twin_refuses_both_kinds_of_ticket(stack, twin_stack):
    async with ByHand(stack, CAT) as by_hand:
        prefill_request = await by_hand.prefill_request()
        with refused("FAILED_PRECONDITION", "other weights"):
            await twin_stack.stub("prefill").Prefill(prefill_request)
        decode_request = await by_hand.decode_request(prefill_request)
        with refused("FAILED_PRECONDITION", "other weights"):
            await twin_stack.stub("decode").Decode(decode_request).read()


@pytest.mark.parametrize("role", ["encoder", "prefill"])
async def test_the_gateway_does_not_pair_twins(stack, twin_stack, role):
    workers = {each: getattr(twin_stack if each == role else stack, each) for each in WORKERS}
    async with running_stack(stack.model, running=workers, allowed_weights="*") as mixed:
        async with asyncio.timeout(30):
            while "whole weights" not in (status := await mixed.client.status()).problem:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    assert not status.ready
    assert f"no {role} worker agrees" in status.problem


def on_workers_of(other, model, **options):
    return running_stack(model, {role: getattr(other, role) for role in WORKERS}, **options)


async def test_a_twin_answers_under_our_name_only_if_the_operator_says_so(stack, twin_stack):
    weights = twin_stack.decode.model.whole_weights_digest
    async with on_workers_of(twin_stack, stack.model, recovery_seconds=0) as ours:
        assert not (await ours.client.status()).ready
        with pytest.raises(TriptychError, match=f"--allowed-weights {weights}"):
            await ours.client.generate("Hi", **GREEDY)
    async with on_workers_of(twin_stack, stack.model, allowed_weights=weights) as ours:
        answers = [await each.client.generate("Hi", **GREEDY) for each in (ours, twin_stack, stack)]
    allowed, twins, own = (answer.system_fingerprint for answer in answers)
    assert allowed == twins != own


async def test_a_gateway_without_the_weights_goes_by_the_folders_name(stack, twin_stack, tmp_path):
    folder = shutil.copytree(stack.model, tmp_path / "a", ignore=shutil.ignore_patterns("*.safe*"))
    served = ModelCheck(Checkpoint(str(folder)), allowed_weights=[])
    first, twin = stack.decode.describe(), twin_stack.decode.describe()
    assert served.difference(first)
    first.model.name = twin.model.name = str(folder)
    assert (served.difference(first), "--allowed-weights" in served.difference(twin)) == ("", True)


@pytest.mark.parametrize("stream", [False, True])
async def test_every_api_says_which_weights_answered(stack, stream):
    [fingerprint] = (await stack.http.get("/status")).json()["system_fingerprints"]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "model": stack.model}
    bodies = {"chat/completions": chat, "messages": chat}
    for path, body in (bodies | {"responses": {"input": "Hi", "max_output_tokens": 16}}).items():
        response = await stack.http.post(f"/v1/{path}", json=body | {"stream": stream})
        assert f'"system_fingerprint":"{fingerprint}"' in response.text.replace(" ", "")


async def test_a_twin_never_carries_an_answer_on(stack, twin_stack):
    async with (
        fleet(stack.model, [1], topology="epd", allowed_weights="*") as ours,
        AsyncExitStack() as held,
    ):
        [worker] = ours.decode
        asking = asyncio.create_task(ours.client.generate("Hi", max_tokens=900, min_tokens=900))
        await eventually(lambda: worker.describe().load.batches > 20)
        await worker.server._grpc.stop(grace=None)
        port = worker.server.address.rpartition(":")[2]
        await held.enter_async_context(serve("worker", twin_stack.model, stages="epd", port=port))
        with pytest.raises(TriptychError, match="replaced during the answer"):
            await asking


@pytest.fixture
def large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(digests.hub, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    file = tmp_path / "model.safetensors"
    file.write_bytes(random.Random(0).randbytes(2 * PIECE_BYTES + 5))
    return file


def test_the_whole_digest_that_files_hold_never_changes(large_file):
    assert digest_whole_weights([large_file]) == "5a0a6cbd5e7bd93240c7c83063cb3c57"


@pytest.mark.parametrize("offset", [0, PIECE_BYTES - 1, PIECE_BYTES, 2 * PIECE_BYTES + 4])
def test_one_changed_bit_is_seen_though_the_size_and_date_are_kept(large_file, offset):
    before, status = digest_whole_weights([large_file]), large_file.stat()
    content = bytearray(large_file.read_bytes())
    content[offset] ^= 1
    large_file.write_bytes(content)
    os.utime(large_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest_whole_weights([large_file]) != before


def test_a_large_file_is_read_once_unless_its_note_is_lost(large_file, monkeypatch):
    reads, read = [], digests._file_digest
    monkeypatch.setattr(digests, "_file_digest", lambda path: reads.append(path) or read(path))
    expected = digest_whole_weights([large_file])
    assert (digest_whole_weights([large_file]), len(reads)) == (expected, 1)

    [note] = Path(digests.hub.HF_ASSETS_CACHE).glob("triptych/*/*")
    note.write_bytes(note.read_bytes()[:7])
    for _ in range(2):
        assert (digest_whole_weights([large_file]), len(reads)) == (expected, 2)

    monkeypatch.setattr(digests.hub, "HF_ASSETS_CACHE", os.devnull)  # it cannot be written
    assert (digest_whole_weights([large_file]), len(reads)) == (expected, 3)
