"""What only the SGLang back end has to get right."""

import asyncio

import grpc
import pytest

from tests.support.pictures import photo
from tests.support.processes import is_gone, triptych_up, wait_until
from tests.support.reference import reference_for
from tests.support.stack import assert_unused, running_stack
from tests.support.workers import WorkerProcess
from tests.workers.backends import sglang_on_cpu
from triptych import Client, message

pytestmark = pytest.mark.timeout(900)


def worker(role, model, folder, *flags):
    environment = sglang_on_cpu.environment() | {"FAIL_A_THREAD_ON": str(folder / "fail")}
    options = {"python": sglang_on_cpu.python(), **environment}
    return WorkerProcess(role, model, folder, *sglang_on_cpu.FLAGS, *flags, **options)


def test_up_serves_qwen3_vl_on_loopback_and_leaves_no_process(tiny, tmp_path):
    model = tiny("qwen3_vl")
    flags = [f"--model={model}", f"--sglang-python={sglang_on_cpu.python()}", *sglang_on_cpu.FLAGS]
    pictures = [photo("chelsea", (200, 90)), photo("rocket", (70, 180))]
    flags += ["--max-batch-tokens=32", "--log-level=info"]
    with triptych_up(tmp_path, *flags, **sglang_on_cpu.environment()) as up:
        children = up.wait_until_ready(seconds=600).children()
        with Client(up.address) as client:
            for each in client.status().workers:
                assert_unused(each.info.load)
            assert up.log.read_text().count("the engine is warm") == 2
            for count in range(3):
                messages = [message("user", "What is this?", pictures[:count])]
                answer = client.generate(messages, temperature=0, max_tokens=48)
                reference_for(model).assert_parity(answer, messages, 48)
        sockets = [each for child in children for each in child.net_connections()]
    hosts = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    assert hosts <= {"127.0.0.1", "::1"}
    assert len(children) >= 8
    wait_until(lambda: all(map(is_gone, children)), seconds=10)


@pytest.mark.exhaustive
async def test_prefill_and_decode_in_one_worker(tiny, tmp_path):
    model, pictures = tiny("qwen2_5_vl"), [photo("chelsea", (200, 90)), photo("rocket", (70, 180))]
    with worker("worker", model, tmp_path, "--stages=pd", "--max-batch-tokens=32") as both:
        running = {"worker": both.wait_until_ready()}
        assert "the engine is warm" in both.log.read_text()
        assert_unused(both.describe().load)
        async with running_stack(model, running=running, topology="e+pd") as stack:

            async def check(count, tokens):
                messages = [message("user", "What is this?", pictures[:count])]
                options = {"temperature": 0, "max_tokens": tokens, "logprobs": 2}
                answer = await stack.client.generate(messages, **options)
                reference_for(model).assert_parity(answer, messages, tokens)
                reference_for(model).assert_logprobs(answer, messages, 2)

            await asyncio.gather(
                *(check(count, tokens) for count in range(3) for tokens in (1, 32))
            )
            start = both.describe().load.batches
            for seconds in (0.005, 0.02, 0.05, 0.3):
                asking = stack.client.generate("Hi", max_tokens=900, ignore_eos=True)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(asking, seconds)
            await stack.assert_nothing_held()
            assert both.describe().load.batches - start < 450
            await check(2, 8)


def kill_the_scheduler(prefill):
    next(each for each in prefill.children() if "scheduler" in " ".join(each.cmdline())).kill()


def end_one_of_its_threads(prefill):
    prefill.log.with_name("fail").touch()


@pytest.mark.exhaustive
@pytest.mark.parametrize("harm", [kill_the_scheduler, end_one_of_its_threads])
def test_a_dead_engine_ends_its_worker(tiny, tmp_path, harm):
    with worker("prefill", tiny("qwen2_5_vl"), tmp_path, "--sglang-arg=page_size=4") as prefill:
        assert prefill.wait_until_ready().describe().capabilities.block_size_tokens == 4
        children = prefill.children()
        harm(prefill)
        assert prefill.process.wait(20) == 1
        with pytest.raises(grpc.RpcError):
            prefill.describe()
    assert "the SGLang engine has died" in prefill.log.read_text()
    wait_until(lambda: all(map(is_gone, children)), seconds=10)


@pytest.mark.parametrize(
    ("family", "flag", "cause"),
    [
        ("llava_next", "--nice=0", "Use --backend hf"),
        ("qwen2_5_vl", "--sglang-arg=no_such_option=1", "no_such_option"),
    ],
)
def test_a_worker_says_why_it_cannot_start(tiny, tmp_path, family, flag, cause):
    with worker("decode", tiny(family), tmp_path, flag) as decode:
        assert decode.process.wait(300) == 1
    assert cause in decode.log.read_text().splitlines()[-1]
