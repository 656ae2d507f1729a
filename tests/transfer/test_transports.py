"""The name that a write gives to its transport, from real UCX agents."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import files
from unittest.mock import patch

import pytest
import torch

from triptych.memory.pool import Pool
from triptych.transfer.agent import NixlAgent


class Peer:
    async def start(self, thread, environment):
        with patch.dict(os.environ, environment):
            self.agent = NixlAgent(secrets.token_hex(8), thread, loopback_only=True)
        self.pool = Pool("test", 2, {"test": (2**20,)}, torch.uint8, torch.device("cpu"))
        await self.agent.register(self.pool)
        return self

    async def write_to(self, other):
        return await self.agent.write(self.pool, [0], other.agent.destination(other.pool, [1]))


@pytest.fixture
def peer():
    """A remote one has nothing but TCP, as if it were on another host."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda remote=False: Peer().start(thread, {"UCX_TLS": "tcp"} if remote else {})


@pytest.mark.parametrize(("remote", "transport"), [(True, "tcp"), (False, "cma")])
@pytest.mark.parametrize("encoder_is_remote", [True, False])
async def test_only_its_own_writes_count(peer, encoder_is_remote, remote, transport):
    encoder, prefill = await peer(encoder_is_remote), await peer()
    decoders = [await peer(remote), await peer(remote)]
    await encoder.write_to(prefill)
    assert [await prefill.write_to(each) for each in decoders] == [transport, transport]


async def test_a_doubt_is_stated(peer):
    prefill = await peer()
    decoders = [await peer(remote) for remote in (False, True, False)]
    for _ in range(2):
        assert [await prefill.write_to(each) for each in decoders] == ["cma", "tcp", "cma or tcp"]


def test_ucx_keeps_no_mapping_of_a_peers_gpu_memory():
    """With its cache, a dead worker's pool would stay in the GPU that its successor needs."""
    with patch.dict(os.environ), ThreadPoolExecutor(1) as thread:
        os.environ.pop("UCX_CUDA_IPC_CACHE", None)
        NixlAgent(secrets.token_hex(8), thread, loopback_only=True, on_gpu=True)
        assert os.environ["UCX_CUDA_IPC_CACHE"] == "n"
    # UCX loads its CUDA module only on a GPU host, so this is what shows that it has the option.
    module = next(each for each in files("nixl-cu13") if each.name.startswith("libuct_cuda.so"))
    assert b"Enable remote IPC memory handle mapping cache" in module.read_binary()
