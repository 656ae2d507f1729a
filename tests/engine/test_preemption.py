"""Many answers to one prompt, swapped out of a small pool and back by the real engine."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.runners import runner_inputs, sequence
from triptych.engine.engine import Engine
from triptych.engine.scheduler import BatchLimits
from triptych.errors import TriptychError
from triptych.memory.pool import Pool
from triptych.runner.executor import DeviceExecutor
from triptych.runner.hf import HfRunner
from triptych.runner.interface import RunnerInputs

BLOCK_SIZE, PROMPT_BLOCKS, ANSWERS, ANSWER_TOKENS = 4, 40, 12, 11
MOST_OWN_BLOCKS = 3  # of one answer, past the prompt's full blocks
SMALL_POOL = PROMPT_BLOCKS + ANSWERS + 2
LARGE_POOL = PROMPT_BLOCKS + ANSWERS * MOST_OWN_BLOCKS


class Run:
    """It notes the most blocks that were ever in host memory at once."""

    def __init__(self, inputs, blocks):
        shape = inputs.cache.shape[1:]
        pool = Pool("kv", blocks, {"kv": shape}, torch.float32, torch.device("cpu"))
        cache = pool.rows.view(-1, *shape)
        runner = HfRunner(RunnerInputs(inputs.model, inputs.family, cache, None))
        self.executor = DeviceExecutor(runner, pool, ThreadPoolExecutor(1), inputs.layout)
        self.engine = Engine(self, pool.allocator, inputs.layout, BatchLimits(ANSWERS, 512, 512))
        self.allocator = pool.allocator
        self.most_saved = 0
        self._sequences = []

    def start(self, plan):
        self.executor.start(plan)

    async def finish(self):
        result = await self.executor.finish()
        saved = {block.data_ptr() for each in self._sequences for block in each.swapped or ()}
        self.most_saved = max(self.most_saved, len(saved))
        return result

    async def answers(self):
        stepping = asyncio.create_task(self.engine.run())
        await self._answer(seed=0, tokens=1)  # which caches the prompt
        answering = [self._answer(seed, ANSWER_TOKENS) for seed in range(ANSWERS)]
        answers = await asyncio.gather(*answering, return_exceptions=True)
        await asyncio.sleep(0)
        stepping.cancel()
        return answers

    async def _answer(self, seed, tokens):
        each = sequence(PROMPT_BLOCKS * BLOCK_SIZE + 1, tokens, seed, temperature=1)
        self._sequences.append(each)
        async with self.engine.admit(each):
            return [token.id async for new in self.engine.generate(each) for token in new]


@pytest.fixture(scope="module")
def inputs(tiny):
    return runner_inputs(tiny("llava"), BLOCK_SIZE, device=torch.device("cpu"))


@pytest.fixture(scope="module")
async def undisturbed(inputs):
    run = Run(inputs, LARGE_POOL)
    answers = await run.answers()
    assert not run.engine.preemptions
    assert len(set(map(tuple, answers))) == ANSWERS
    return answers


async def test_a_shared_prompt_is_saved_once_and_shared_again(inputs, undisturbed):
    run = Run(inputs, SMALL_POOL)
    assert await run.answers() == undisturbed
    assert run.engine.preemptions >= ANSWERS // 2
    assert PROMPT_BLOCKS < run.most_saved <= PROMPT_BLOCKS + ANSWERS * MOST_OWN_BLOCKS
    # With a copy of the prompt each, the answers would have had to run one after another.
    assert run.engine.steps < 4 * ANSWER_TOKENS
    assert (len(run.executor._swap_space.shared_blocks), run.allocator.used) == (0, 0)


async def test_a_prompt_that_has_left_the_cache_comes_back_from_the_host(inputs, undisturbed):
    def start(plan):
        if plan.swap_out:
            run.allocator.forget_all()
        Run.start(run, plan)

    run = Run(inputs, SMALL_POOL)
    run.start = start
    assert await run.answers() == undisturbed


@pytest.mark.parametrize("direction", ["swap_out", "swap_in"])
async def test_a_swap_that_raises_fails_alone(inputs, undisturbed, direction):
    def fail_once(swap):
        delattr(run.executor._swap_space, direction)
        raise MemoryError

    run = Run(inputs, SMALL_POOL)
    setattr(run.executor._swap_space, direction, fail_once)
    answers = await run.answers()
    [error] = [ours for ours, right in zip(answers, undisturbed, strict=True) if ours != right]
    assert isinstance(error, TriptychError)
    assert "MemoryError" in str(error)
    assert run.allocator.used == 0
