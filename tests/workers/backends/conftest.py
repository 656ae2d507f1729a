from contextlib import ExitStack

import pytest

from tests.support.stack import running_stack
from tests.support.workers import WorkerProcess
from tests.workers.backends import sglang_on_cpu

# Small enough for a chunk edge inside an image, and for prefill to refuse a large one.
PREFILL_FLAGS = ["--max-batch-tokens=32", "--embedding-pool-tokens=200"]
DECODE_FLAGS = [
    "--stream-interval-seconds=0",
    "--kv-pool-tokens=1280",
]  # little more than one whole context


@pytest.fixture(scope="module", params=["hf", "sglang"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
async def backend_stack(backend, tiny, tmp_path_factory):
    model, folder = tiny("qwen2_5_vl"), tmp_path_factory.mktemp(backend)
    flags, options = [], {}
    if backend == "sglang":
        flags = [*sglang_on_cpu.FLAGS, "--enable-lora", "--max-loras=2", "--max-lora-rank=8"]
        options = {"python": sglang_on_cpu.python(), **sglang_on_cpu.environment()}
    with ExitStack() as processes:
        workers = {
            role: processes.enter_context(
                WorkerProcess(role, model, folder, *flags, *own, **options)
            )
            for role, own in [("prefill", PREFILL_FLAGS), ("decode", DECODE_FLAGS)]
        }
        for worker in workers.values():
            worker.wait_until_ready()
        async with running_stack(model, running=workers, recovery_seconds=600) as stack:
            yield stack


@pytest.fixture
async def stack(backend_stack):
    """Prefill and decode are processes on each back end in turn. A test must leave nothing held."""
    await backend_stack.clear_caches()
    yield backend_stack
    await backend_stack.assert_nothing_held()
