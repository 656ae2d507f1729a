"""A worker forgets the peers that have gone, and never one with a transfer in flight."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import eventually, paused, serve
from tests.transfer.test_transports import Peer
from triptych import message
from triptych.rpc.dialer import Dialer
from triptych.rpc.tasks import BackgroundTasks
from triptych.settings import NetworkSettings
from triptych.transfer.owners import OwnerChannels
from triptych.transfer.remote_agents import REMEMBERED_PEERS
from triptych.transfer.transports import UcxLog

CAT = [message("user", "What is this?", [photo("chelsea")])]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(params=[{}, {"UCX_TLS": "tcp"}], ids=["cma", "tcp"])
def peer(request):
    with ThreadPoolExecutor(1) as thread:
        yield lambda: Peer().start(thread, request.param)


def is_known_to_nixl(agent, name):
    nixl = agent._nixl
    return agent._agent.checkRemoteMD(name, nixl.nixlXferDList(nixl.DRAM_SEG)) == nixl.NIXL_SUCCESS


async def test_an_owner_forgets_those_that_have_gone_and_keeps_the_rest(peer, monkeypatch):
    monkeypatch.setattr("triptych.transfer.agent.PING_INTERVAL_SECONDS", 0.01)
    owner, staying, leaving = await peer(), await peer(), await peer()
    for each in (staying, leaving):
        await owner.write_to(each)
    forgetting = asyncio.create_task(owner.agent.forget_departed_peers())
    leaving.agent._agent = leaving.agent._peers = None  # which closes its connections
    await eventually(lambda: not is_known_to_nixl(owner.agent, leaving.agent._name))
    forgetting.cancel()
    assert len(owner.agent._peers) == 1
    assert is_known_to_nixl(owner.agent, staying.agent._name)
    await owner.write_to(staying)  # which comes after the pings
    staying.agent._peers.forget_departed()
    assert not staying.agent._agent.getNotifs({})


async def test_a_worker_looks_for_departed_peers(stack, monkeypatch):
    monkeypatch.setattr("triptych.transfer.agent.PING_INTERVAL_SECONDS", 0.01)
    async with serve("decode", stack.model) as worker:
        leaving = await Peer().start(worker._nixl_thread, {})
        await worker._agent.register(leaving.pool)  # as a source with rows of the same size
        await worker._agent.write(leaving.pool, [1], leaving.agent.destination(leaving.pool, [0]))
        assert len(worker._agent._peers) == 1
        leaving.agent._agent = leaving.agent._peers = None
        await eventually(lambda: not worker._agent._peers)


async def test_a_failed_write_spares_another_that_is_in_flight(peer):
    owner, consumer = await peer(), await peer()
    agent, name = owner.agent, consumer.agent._name
    owner.pool.rows[0].random_()
    destination = consumer.agent.destination(consumer.pool, [1])
    failing, in_flight = (agent._post("write", owner.pool, [0], destination)[0] for _ in "ab")
    await eventually(lambda: agent._agent.getXferStatus(failing) == agent._nixl.NIXL_SUCCESS)
    agent._finish(failing, destination, succeeded=False)
    agent._peers.forget_departed()
    assert is_known_to_nixl(agent, name)
    await eventually(lambda: agent._agent.getXferStatus(in_flight) == agent._nixl.NIXL_SUCCESS)
    agent._finish(in_flight, destination, succeeded=True)
    assert not is_known_to_nixl(agent, name)
    assert torch.equal(consumer.pool.rows[1], owner.pool.rows[0])


async def test_a_channel_is_closed_when_idle_but_not_under_a_slow_transfer(stack, monkeypatch):
    monkeypatch.setattr("triptych.transfer.owners.IDLE_SECONDS", 0)
    channels, address = stack.prefill.redeemer._owners._channels, stack.encoder.server.address
    for _ in range(2):
        await stack.clear_caches()
        with paused(stack.encoder._agent._thread):
            asking = asyncio.create_task(stack.client.generate(CAT, **GREEDY))
            await eventually(lambda: stack.encoder.transfers.writes)
            await asyncio.sleep(0.05)
            assert address in channels
        reference_for(stack.model).assert_parity(await asking, CAT, 8)
        await eventually(lambda: address not in channels)


async def test_a_peer_that_nixl_has_dropped_is_loaded_again(peer):
    """As when a connection breaks under one write, with the next already queued."""
    owner, consumer = await peer(), await peer()
    await owner.write_to(consumer)
    owner.pool.rows[0].random_()
    owner.agent._agent.invalidateRemoteMD(consumer.agent._name)
    await owner.write_to(consumer)
    assert torch.equal(consumer.pool.rows[1], owner.pool.rows[0])


async def test_a_thousand_owners_leave_a_bounded_number_of_channels():
    tasks = BackgroundTasks()
    owners = OwnerChannels(Dialer(NetworkSettings()), tasks)
    with owners.stub("127.0.0.1:1"):  # a channel connects at its first call, so none here does
        in_use = owners._channels["127.0.0.1:1"]
        for port in range(2, 1002):
            with owners.stub(f"127.0.0.1:{port}"):
                pass
        assert len(owners._channels) == REMEMBERED_PEERS + 1
        assert owners._channels["127.0.0.1:1"] is in_use
    await owners.close()
    await eventually(lambda: not tasks._running)


def test_the_log_of_ucx_keeps_no_line_that_has_been_read():
    log = UcxLog()
    with Path(f"/proc/self/fd/{log._file}").open("w") as as_ucx_does:
        for _ in range(100):
            print("| a line of a table |\n" * 1000, file=as_ucx_does, flush=True)
            log.read("agent")
        print("| agent intra-node cfg#1 |", file=as_ucx_does)
        print("remote memory write by ucp_put*(multi) from host memory to host", file=as_ucx_does)
        print("| 0..inf | zero-copy | cma/memory |", file=as_ucx_does)
    assert log.read("agent") == {("host", "host"): "cma"}
    status = os.fstat(log._file)
    assert status.st_blocks * 512 < status.st_size / 100
