"""Checkpoints that differ anywhere in their weights are told apart, wherever two of them meet."""

import asyncio
import os
import random
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from tests.support.by_hand import ByHand
from tests.support.checkpoints import twin_of
from tests.support.pictures import photo
from tests.support.stack import WORKERS, eventually, fleet, refused, running_stack, serve
from triptych import TriptychError, message
from triptych.models import digests
from triptych.models.digests import PIECE_BYTES, digest_whole_weights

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
    async with running_stack(stack.model, running=workers) as mixed:
        async with asyncio.timeout(30):
            while "whole weights" not in (status := await mixed.client.status()).problem:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    assert not status.ready
    assert f"no {role} worker agrees" in status.problem


async def test_an_encoder_without_the_whole_digest_still_serves(stack):
    """As one of the first release does, during a rolling upgrade."""
    expected = await stack.client.generate(CAT, **GREEDY)
    await stack.clear_caches()
    async with serve("encoder", stack.model) as encoder:
        encoder.model.whole_weights_digest = encoder.leases.whole_weights_digest = ""
        workers = {"encoder": encoder, "prefill": stack.prefill, "decode": stack.decode}
        async with running_stack(stack.model, running=workers) as mixed:
            answer = await mixed.client.generate(CAT, **GREEDY)
        assert encoder.describe().load.tiles_encoded == 1
    assert answer.token_ids == expected.token_ids


async def test_a_twin_never_carries_an_answer_on(stack, twin_stack):
    async with fleet(stack.model, [1], topology="epd") as ours, AsyncExitStack() as held:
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
