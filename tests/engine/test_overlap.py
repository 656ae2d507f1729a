"""Answers stay exact whatever happens while a step is in flight, on the real engine.

Each test runs as on a CPU, and as on a GPU, where a step is read only after the next is queued.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
import torch

from tests.support.runners import runner_inputs, sequence
from tests.support.stack import eventually
from triptych.engine.engine import Engine
from triptych.engine.scheduler import BatchLimits
from triptych.errors import TriptychError
from triptych.memory.pool import Pool
from triptych.runner import tensors
from triptych.runner.batch import pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.executor import DeviceExecutor
from triptych.runner.hf import HfRunner
from triptych.runner.interface import RunnerInputs
from triptych.runner.plan import Chunk
from triptych.runner.sampling.sampler import sample

BLOCK_SIZE, TOKENS, CPU = 4, 9, torch.device("cpu")
OPTIONS = [
    {"temperature": 0},
    {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "top_p": 0.9},
    {"top_k": 20, "logprobs": 2},
]
both_ways = pytest.mark.parametrize("reads_late", [False, True], ids=["cpu", "gpu"])


def question(number, **options):
    each = sequence(5 + 6 * number, TOKENS, seed=number, **OPTIONS[number], **options)
    each.transcript.token_ids[:] = range(10 * number, 10 * number + len(each))
    return each


@pytest.fixture(scope="module")
def inputs(tiny):
    return runner_inputs(tiny("llava"), BLOCK_SIZE, device=CPU)


@pytest.fixture(scope="module")
@torch.inference_mode()
def expected(inputs):
    """Each answer alone, with no engine: every token is read from the start of its prompt."""
    answers = []
    for each in map(question, range(len(OPTIONS))):
        each.block_table = list(range(10))
        while not each.transcript.finish:
            batch = pack([Chunk(each, 0, len(each))], BlockTables(inputs.layout, CPU))
            [token] = sample(HfRunner(inputs)(batch), [each.transcript])
            each.transcript.append(*token)
        answers.append(each.transcript.token_ids[-TOKENS:])
    return answers


class Rig:
    """The real engine and executor, with hooks at each point of a step."""

    def __init__(self, inputs, reads_late, blocks):
        shape = inputs.cache.shape[1:]
        self.pool = Pool("kv", blocks, {"kv": shape}, torch.float32, CPU)
        cache = self.pool.rows.view(-1, *shape)
        self.events = []
        self.after_forward = lambda batch, logits: None
        self.at_event = lambda: None
        self._runner = HfRunner(RunnerInputs(inputs.model, inputs.family, cache, None))
        self._executor = DeviceExecutor(
            self.forward, self.pool, ThreadPoolExecutor(1), inputs.layout
        )
        self._executor.reads_late = reads_late
        self.engine = Engine(self, self.pool.allocator, inputs.layout, BatchLimits(3, 8, 4))

    def forward(self, batch):
        self.events.append("forward")
        logits = self._runner(batch)
        self.after_forward(batch, logits)
        return logits

    def start(self, plan):
        self._executor.start(plan)
        self.at_event()

    async def finish(self):
        await asyncio.sleep(0)
        # Every block of a step in flight must still be held.
        for plan in self.engine.scheduler.in_flight:
            assert all(
                len(each.sequence.block_table) * BLOCK_SIZE >= each.end for each in plan.chunks
            )
        result = await self._executor.finish()
        self.at_event()
        await asyncio.sleep(0)
        return result

    async def answer(self, each):
        async with self.engine.admit(each):
            return [token.id async for new in self.engine.generate(each) for token in new]


@asynccontextmanager
async def running(inputs, reads_late, blocks=40):
    rig = Rig(inputs, reads_late, blocks)
    async with asyncio.TaskGroup() as group:
        stepping = group.create_task(rig.engine.run())
        yield rig
        await eventually(lambda: not (rig.pool.allocator.used or rig.engine.scheduler.in_flight))
        stepping.cancel()


async def answer_all(rig, questions=None):
    questions = questions or map(question, range(len(OPTIONS)))
    return await asyncio.gather(*map(rig.answer, questions), return_exceptions=True)


@both_ways
@pytest.mark.parametrize("blocks", [7, 8, 10, 12, 40])
async def test_answers_are_exact_under_preemption(inputs, expected, reads_late, blocks):
    async with running(inputs, reads_late, blocks) as rig:
        assert await answer_all(rig) == expected
        assert bool(rig.engine.preemptions) == (blocks < 40)


@both_ways
async def test_a_cancel_at_any_point_harms_no_answer_and_no_cached_block(
    inputs, expected, reads_late
):
    for point in range(24):
        async with running(inputs, reads_late, blocks=12) as rig:
            tasks = [asyncio.create_task(rig.answer(question(at))) for at in range(len(OPTIONS))]
            countdown = iter(range(point, -1000, -1))
            rig.at_event = lambda left=countdown, task=tasks[1]: next(left) or task.cancel()
            first, cancelled, last = await asyncio.gather(*tasks, return_exceptions=True)
            assert isinstance(cancelled, asyncio.CancelledError), point
            assert [first, last] == [expected[0], expected[2]]
            assert await rig.answer(question(1)) == expected[1]


@both_ways
async def test_a_token_after_a_stop_is_dropped(inputs, expected, reads_late):
    for stop in expected[1]:
        async with running(inputs, reads_late) as rig:
            stopping = question(1, stop_token_ids=frozenset([stop]))
            answers = await answer_all(rig, [question(0), stopping, question(2)])
        length = expected[1].index(stop) + 1
        assert answers == [expected[0], expected[1][:length], expected[2]]
        assert stopping.transcript.generated == length


@both_ways
async def test_a_prompts_blocks_can_be_handed_over_as_its_token_comes(inputs, expected, reads_late):
    async with running(inputs, reads_late) as rig:
        beside = asyncio.create_task(rig.answer(question(0)))
        prompt, rest = question(1), question(1)
        prompt.prefill_only, prompt.final_length = True, len(prompt) + 1
        async with rig.engine.admit(prompt):
            [[token]] = [tokens async for tokens in rig.engine.generate(prompt)]
            rest.block_table, rest.computed = list(prompt.block_table), len(rest)
            rig.pool.allocator.retain(rest.block_table)
        rest.transcript.append(token.id)
        rest.length += 1
        assert [token.id, *await rig.answer(rest)] == expected[1]
        assert await beside == expected[0]


@both_ways
@pytest.mark.parametrize("fault", ["raises", "is not finite"])
async def test_a_fault_at_any_token_fails_alone(inputs, expected, reads_late, fault):
    for length in range(len(question(2)), len(question(2)) + TOKENS):
        culprit = question(2)

        def spoil(batch, logits, length=length, culprit=culprit):
            for index, at in enumerate(batch.logit_indices.tolist()):
                block = int(batch.slot_mapping[at]) // BLOCK_SIZE
                if block in culprit.block_table and batch.positions[0, at] == length - 1:
                    if fault == "raises":
                        raise RuntimeError(fault)
                    logits[index] = torch.nan

        async with running(inputs, reads_late) as rig:
            rig.after_forward = spoil
            *answers, error = await answer_all(rig, [question(0), question(1), culprit])
        assert answers == expected[:2]
        assert isinstance(error, TriptychError)
        assert len(culprit) == length


async def test_on_a_gpu_a_step_waits_once_and_only_for_the_step_before(inputs, monkeypatch):
    def wait(copy, original=tensors.HostCopy.wait):
        rig.events.append("wait")
        return original(copy)

    monkeypatch.setattr(tensors.HostCopy, "wait", wait)
    async with running(inputs, reads_late=True) as rig:
        await rig.answer(question(0))
    assert rig.events == ["forward", *["forward", "wait"] * (TOKENS - 1), "wait"]
