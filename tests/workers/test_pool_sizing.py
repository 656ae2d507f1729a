"""KV pools that size themselves. A count of the pools' bytes stands for a GPU's memory."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
import torch

from tests.models.test_parity import TWO_IMAGES, check
from tests.support.stack import WORKERS, running_stack, serve
from triptych.errors import StartupError
from triptych.memory import pool
from triptych.settings import MIB, Limits
from triptych.workers import device
from triptych.workers.gpu_share import GpuShare, MemoryClaim

TOTAL_BYTES, TOWER_BYTES = 200 * MIB, 10 * MIB
OPTIONS = {"kv_memory_fraction": None, "embedding_pool_tokens": 1024, "max_batch_size": 4}


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    memory = SimpleNamespace(free=TOTAL_BYTES, uuid="GPU-0")

    def allocate(size_bytes, original=pool._allocate_on_host):
        memory.free -= size_bytes
        return original(size_bytes)

    def join(self, settings, context_tokens, roles, original=device.Device.__init__):
        original(self, settings, context_tokens, roles)
        self.share = self._join_gpu(roles)

    async def run(self, *call, original=device.Device.run):
        async with one_at_a_time:  # transformers cannot load two models at once in one process
            return await original(self, *call)

    one_at_a_time = asyncio.Lock()
    monkeypatch.setattr(device.Device, "run", run)
    monkeypatch.setenv("TRIPTYCH_CLAIMS_FOLDER", str(tmp_path))
    monkeypatch.setattr(pool, "_allocate_on_host", allocate)
    monkeypatch.setattr(device.Device, "__init__", join)
    monkeypatch.setattr(device, "TOWER_BYTES", TOWER_BYTES)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: memory)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (memory.free, TOTAL_BYTES))
    return memory


async def test_stages_that_start_together_divide_what_is_free(tiny, gpu):
    model = tiny("qwen3_5")
    async with AsyncExitStack() as held:
        starting = [held.enter_async_context(serve(role, model, **OPTIONS)) for role in WORKERS]
        workers = dict(zip(WORKERS, await asyncio.gather(*starting), strict=True))
        prefill, decode = (workers[role]._pools[-1].rows.nbytes for role in WORKERS[1:])
        assert decode == pytest.approx(2 * prefill, rel=0.01)
        assert gpu.free == pytest.approx(device.GPU_MARGIN * TOTAL_BYTES + TOWER_BYTES, rel=0.01)
        async with running_stack(model, running=workers) as stack:
            await check(stack, TWO_IMAGES)

        with pytest.raises(StartupError, match="must start together"):
            await held.enter_async_context(serve("decode", model, **OPTIONS))


async def test_a_flag_overrides_the_sizing(tiny, gpu):
    async with serve("decode", tiny("llava"), kv_pool_tokens=512, **OPTIONS) as worker:
        assert worker.describe().capabilities.pool_tokens == 512


async def test_a_worker_that_dies_while_it_loads_holds_nobody_up(tmp_path):
    ours, other = (GpuShare(tmp_path, MemoryClaim(pool_weight=1)) for _ in range(2))

    async def take():
        async with ours.turn(lambda: 100) as pool_bytes:
            return pool_bytes

    taking = asyncio.create_task(take())
    await asyncio.sleep(0)
    assert not taking.done()
    other.close()
    assert await taking == 100


def test_the_queue_follows_the_pool_unless_a_flag_sets_it():
    assert [Limits().queued_tokens(pool) for pool in (4096, 900_000)] == [65536, 900_000]
    assert Limits(max_queued_tokens=10).queued_tokens(900_000) == 10
