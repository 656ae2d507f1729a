"""How decode gives way: to other workers on its cores, and to a gateway that is behind."""

import asyncio
from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.by_hand import ByHand
from tests.support.pictures import photo
from tests.support.stack import eventually, paused, running_stack
from triptych import message
from triptych import v1 as pb
from triptych.rpc.dialer import Dialer
from triptych.workers import shared_cores

LONG = {"max_tokens": 200, "min_tokens": 200, "temperature": 0}


@pytest.mark.parametrize("role", ["encoder", "prefill"])
async def test_decode_rests_only_while_another_worker_computes(tiny, tmp_path, monkeypatch, role):
    for name in ("REST_PER_STEP", "LONGEST_REST_SECONDS"):
        monkeypatch.setattr(shared_cores, name, 1e9)
    async with running_stack(tiny("llava"), cores_file=tmp_path / "cores") as stack:

        def steps():
            return stack.decode.describe().load.batches

        with ExitStack() as busy:
            with paused(stack.decode.device.thread):
                asking = asyncio.create_task(stack.client.generate("Hi", **LONG))
                await eventually(lambda: stack.decode.describe().load.rows_received)
                busy.enter_context(paused(getattr(stack, role).device.thread))
                await asyncio.sleep(0.1)  # for it to say that it computes
            await asyncio.sleep(0.5)
            before = steps()
            await asyncio.sleep(0.3)
            assert 0 < steps() == before < 199
        assert len((await asking).token_ids) == 200


async def test_the_event_loop_starts_no_team_of_threads(tiny):
    """torch would share out work on so many values, and a second team slows every step."""
    large = []

    class Watching(TorchDispatchMode):  # it sees only this thread
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if torch.is_tensor(result) and result.numel() >= 2**15 and not operation.is_view:
                large.append(operation)
            return result

    folder, picture = tiny("llava"), photo()
    with Watching():
        async with running_stack(folder) as stack:
            await stack.client.generate("Hi", images=[picture], max_tokens=4)
    assert not large


async def test_a_worker_that_never_lets_go_only_slows_answers(tiny, tmp_path):
    async with running_stack(tiny("llava"), cores_file=tmp_path / "cores") as stack:
        with paused(stack.encoder.device.thread):
            assert len((await stack.client.generate("Hi", **LONG)).token_ids) == 200


async def test_a_reader_that_is_behind_gets_the_same_tokens_in_few_messages(stack):
    expected = await stack.client.generate("Hi", **LONG)
    dialer = Dialer(stack.decode.settings)
    async with (
        ByHand(stack, [message("user", "Hi")], **LONG) as walk,
        dialer.channel(stack.decode.server.address, carries_tokens=True) as channel,
    ):
        before = stack.decode.describe().load.batches
        call = pb.DecodeServiceStub(channel).Decode(await walk.decode_request())
        await eventually(lambda: stack.decode.describe().load.batches == before + 199)
        messages = [each async for each in call]
    assert [token.id for each in messages for token in each.tokens] == expected.token_ids[1:]
    assert len(messages) < 20
