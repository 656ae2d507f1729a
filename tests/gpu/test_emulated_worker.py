"""A whole worker with a GPU's default settings, on a CPU. Only the lowest kernels stand in."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.gpu.test_bfloat16 import ERROR_RATIO, strays
from tests.support.builders.scripted import with_context
from tests.support.checkpoints import FAMILIES
from tests.support.emulation import emulate_gpu_workers, forbid_plain_fallback
from tests.support.pictures import photo
from tests.support.reference import assert_same_tokens, reference_for
from tests.support.stack import running_stack
from triptych import message

GPU_DEFAULTS = {"device": "cpu", "kv_memory_fraction": None, "embedding_memory_fraction": 0.05}
CHATS = [
    [message("user", "What is this?", [photo("chelsea", (200, 90))])],
    [message("user", "And these?", [photo("rocket", (70, 180)), photo()])],
    *([message("user", f"Case {at}. " * at)] for at in range(1, 20)),
]


pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def gpu_stack(tiny, tmp_path, monkeypatch):
    @asynccontextmanager
    async def start(family, **options):
        emulate_gpu_workers(monkeypatch)
        forbid_plain_fallback(monkeypatch)
        model = with_context(tiny, tmp_path)(family)  # which holds the check's whole long prompt
        options |= GPU_DEFAULTS | {"claims_folder": tmp_path}
        async with running_stack(model, topology="epd", **options) as stack:
            problems = stack.decode.fast_paths.problems
            assert problems.keys() >= {"compiled vision layers", "compiled layers", "CUDA graphs"}
            assert not {name: problem for name, problem in problems.items() if problem}
            yield stack
            await stack.assert_nothing_held()

    return start


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each == "qwen2_5_vl" else pytest.mark.exhaustive)
        for each in FAMILIES
    ],
)
async def test_it_has_every_fast_path_and_answers_exactly(gpu_stack, family):
    async with gpu_stack(family) as stack:
        answers = await asyncio.gather(
            *(stack.client.generate(each, temperature=0, max_tokens=24) for each in CHATS)
        )
    reference = reference_for(stack.model)
    for answer, chat in zip(answers, CHATS, strict=True):
        expected = reference.generate_along(answer.token_ids, reference.inputs(chat), 24)
        assert_same_tokens(answer.token_ids, *expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "qwen3_vl_moe"])
async def test_in_its_own_dtype_it_keeps_bfloat16s_rule(gpu_stack, family):
    async with gpu_stack(family, dtype="auto") as stack:
        ours, transformers_own = await strays(stack)
    assert ours < ERROR_RATIO * transformers_own
