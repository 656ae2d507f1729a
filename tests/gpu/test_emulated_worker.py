"""A whole worker with a GPU's default settings, on a CPU. Only the lowest kernels stand in."""

import asyncio

import pytest

from tests.support.checkpoints import FAMILIES
from tests.support.emulation import emulate_gpu_workers, forbid_plain_fallback
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import running_stack
from triptych import message

GPU_DEFAULTS = {"device": "cpu", "kv_memory_fraction": None, "embedding_memory_fraction": 0.05}
CHATS = [
    [message("user", "What is this?", [photo("chelsea", (200, 90))])],
    [message("user", "And these?", [photo("rocket", (70, 180)), photo()])],
    *([message("user", f"Case {at}. " * at)] for at in range(1, 20)),
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each == "qwen2_5_vl" else pytest.mark.exhaustive)
        for each in FAMILIES
    ],
)
async def test_it_starts_with_every_fast_path_and_answers_exactly(
    tiny, tmp_path, monkeypatch, family
):
    emulate_gpu_workers(monkeypatch)
    forbid_plain_fallback(monkeypatch)
    options = GPU_DEFAULTS | {"claims_folder": tmp_path}
    async with running_stack(tiny(family), topology="epd", **options) as stack:
        problems = stack.decode.fast_paths.problems
        assert problems.keys() >= {"compiled vision layers", "compiled layers", "CUDA graphs"}
        assert not {name: problem for name, problem in problems.items() if problem}
        answers = await asyncio.gather(
            *(stack.client.generate(each, temperature=0, max_tokens=24) for each in CHATS)
        )
        await stack.assert_nothing_held()
    for answer, chat in zip(answers, CHATS, strict=True):
        reference_for(stack.model).assert_parity(answer, chat, 24)
