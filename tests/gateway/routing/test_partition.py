"""Workers lose each other, while the gateway still reaches them all."""

import asyncio
import secrets
import socket
from itertools import product

import pytest

from tests.support.namespaces.split_stack import split_stack
from tests.support.pictures import photo
from tests.support.stack import fleet
from triptych import message
from triptych.rpc.calls import open_channel
from triptych.transfer import owners
from triptych_gateway.request.recovery.retries import RetryBudget

CAT = [message("user", "What is this?", [photo("chelsea", (96, 96))])]
OPTIONS = {"temperature": 0, "max_tokens": 4, "min_tokens": 4}


@pytest.mark.system
def test_a_partition_ends_in_recovery_or_a_clear_error(tiny, tmp_path):
    with split_stack(tiny("llava"), tmp_path) as stack:
        stack.check_partitions(cause="the ticket's owner")


@pytest.fixture
async def cut(monkeypatch):
    """A list of (source, target) workers. The target finds the source's port closed."""

    def channel(dialling, address, original=owners.OwnerChannels._channel):
        ends = [(source.server.address, target.redeemer._owners) for source, target in pairs]
        return dead_end if (address, dialling) in ends else original(dialling, address)

    pairs = []
    monkeypatch.setattr(owners.OwnerChannels, "_channel", channel)
    monkeypatch.setattr(owners, "RECONNECT_SECONDS", 0.05)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # refuses connections, and no worker can be given its port
        async with open_channel(f"127.0.0.1:{closed.getsockname()[1]}") as dead_end:
            yield pairs


@pytest.fixture
def failures(monkeypatch):
    """The errors that the gateway has met."""

    async def wait_or_raise(budget, error, *rest, original=RetryBudget.wait_or_raise):
        errors.append(str(error))
        await original(budget, error, *rest)

    errors = []
    monkeypatch.setattr(RetryBudget, "wait_or_raise", wait_or_raise)
    return errors


def by_address(workers):
    return sorted(workers, key=lambda worker: worker.server.address)


@pytest.mark.parametrize(
    ("topology", "counts", "sources", "targets"),
    [
        ("e+p+d", [1, 2, 2], "prefill", "decode"),
        ("e+p+d", [2, 2, 1], "encoder", "prefill"),
        ("e+pd", [2, 2], "encoder", "prefill"),
        ("ep+d", [2, 2], "prefill", "decode"),
    ],
)
async def test_the_one_whole_link_is_found_and_no_cut_one_is_tried_twice(
    tiny, cut, failures, topology, counts, sources, targets
):
    # This family's tiles are spread over every encoder that is fit for them.
    async with fleet(tiny("smolvlm"), counts, topology, recovery_seconds=10) as ours:
        expected = await ours.client.generate(CAT, **OPTIONS)
        cut += product(by_address(getattr(ours, sources)), by_address(getattr(ours, targets)))
        del cut[2]  # the second source and the first target
        for salt in "abcd":
            answer = await ours.client.generate(CAT, cache_salt=salt, **OPTIONS)
            assert answer.token_ids == expected.token_ids
    assert 0 < len(failures) == len(set(failures))


async def test_a_healed_link_comes_back_into_use(tiny, cut, failures):
    async def ask_twice():
        for _ in range(2):
            await ours.client.generate("Hi", cache_salt=secrets.token_hex(), **OPTIONS)

    async with fleet(tiny("smolvlm"), [1, 1, 2], recovery_seconds=0.5) as ours:
        cut.append((ours.prefill[0], ours.decode[0]))
        await ask_twice()
        assert failures
        cut.clear()
        await asyncio.sleep(0.5)
        await ask_twice()
        assert ours.decode[0].describe().load.batches
