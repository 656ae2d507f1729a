"""The families with experts or recurrent layers, and tensor parallelism, on the real engine."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.models.loading.quantised import as_published, quantise
from tests.support.builders.qwen import QWEN_HYBRID_LAYERS
from tests.support.checkpoints import BUILDERS, build
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import running_stack
from tests.workers.backends.test_sglang import worker
from triptych import message

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

PICTURES = [photo("chelsea", (200, 90)), photo("rocket", (70, 180))]
CHUNKS = "--max-batch-tokens=32"  # so that their edges fall inside images
# On a CPU, SGLang saves recurrent states for its prefix cache only with blocks of one token.
ONE_TOKEN_BLOCKS = "--block-size=1"
NO_PREFIX_CACHE = "--sglang-arg=disable_radix_cache=true"


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Builds a tiny checkpoint with the habits of the published ones, which SGLang relies on."""
    layer_types = ["linear_attention", "linear_attention", "full_attention"] * 2
    monkeypatch.setitem(QWEN_HYBRID_LAYERS, "layer_types", layer_types)
    monkeypatch.setitem(QWEN_HYBRID_LAYERS, "num_hidden_layers", len(layer_types))

    def with_three_deepstack_features(family, usual=BUILDERS["qwen3_vl_moe"]):
        processor, config = usual(family)
        config.vision_config.deepstack_visual_indexes = [0, 1, 2]
        return processor, config

    monkeypatch.setitem(BUILDERS, "qwen3_vl_moe", with_three_deepstack_features)
    return lambda family: as_published(build(family, tmp_path / "saved"), tmp_path / "model")


@asynccontextmanager
async def split_stack(model, folder, *flags, on_decode=()):
    with (
        worker("prefill", model, folder, CHUNKS, *flags) as prefill,
        worker("decode", model, folder, *flags, *on_decode) as decode,
    ):
        running = {"prefill": prefill.wait_until_ready(), "decode": decode.wait_until_ready()}
        async with running_stack(model, running=running, recovery_seconds=5) as stack:
            yield stack


async def check_parity(stack, model, tokens=24):
    async def check(count):
        messages = [message("user", "What is this?", PICTURES[:count])]
        answer = await stack.client.generate(messages, temperature=0, max_tokens=tokens, logprobs=2)
        reference_for(model).assert_parity(answer, messages, tokens)
        reference_for(model).assert_logprobs(answer, messages, 2)
        return answer

    return await asyncio.gather(*map(check, range(3)))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_5", [ONE_TOKEN_BLOCKS]),
        ("qwen3_vl_moe", []),
        ("qwen3_5_moe", [NO_PREFIX_CACHE]),
    ],
)
async def test_parity_across_a_handoff(published, tmp_path, family, flags):
    model = published(family)
    async with split_stack(model, tmp_path, *flags, on_decode=["--max-model-len=200"]) as stack:
        await check_parity(stack, model)
        again = await check_parity(stack, model)
        assert any(each.usage.cached_tokens for each in again) == (NO_PREFIX_CACHE not in flags)
        longest = await stack.client.generate("Hi", ignore_eos=True)
        assert longest.usage.prompt_tokens + len(longest.token_ids) == 200
        await stack.assert_nothing_held()


async def test_two_ranks_hand_off_to_two(published, tmp_path, monkeypatch):
    """SGLang reslices the KV between unequal numbers of ranks only on GPUs."""
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|0")  # a core for each rank
    model = published("qwen3_5_moe")
    async with split_stack(model, tmp_path, NO_PREFIX_CACHE, "--sglang-arg=tp_size=2") as stack:
        await check_parity(stack, model)
        # Each rank samples for itself, and one that drew another token would spoil the logits.
        messages = [message("user", "What is this?", PICTURES[:1])]
        drawn = await stack.client.generate(messages, temperature=1, max_tokens=16, logprobs=2)
        reference_for(model).assert_logprobs(drawn, messages, 2)
        await stack.assert_nothing_held()


async def test_an_fp8_checkpoint(tiny, tmp_path):
    model = str(quantise(tiny("qwen3_vl"), tmp_path, "fp8").folder)
    with worker("worker", model, tmp_path, "--stages=pd") as both:
        running = {"worker": both.wait_until_ready()}
        async with running_stack(model, running=running, topology="e+pd") as stack:
            await check_parity(stack, model)
