"""Families through every topology, cache and failure, above all those with windows or states."""

import asyncio
from itertools import cycle, product

import pytest

from tests.models.test_parity import TALL, TWO_IMAGES, WIDE, check
from tests.support.by_hand import ByHand
from tests.support.checkpoints import case
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import busy_one, crash, eventually, fleet, paused, running_stack
from triptych import message
from triptych.client import Answer
from triptych.runner.hf import HfRunner

HYBRIDS = ["qwen3_5", "gemma4", "gemma4_moe"]
TOPOLOGIES = ["e+pd", "ep+d", "epd"]
OTHERS = ["qwen3_5_moe", "qwen3_vl_moe", "paddleocr_vl", "glm_ocr", "internvl", "mistral3"]
OTHERS += ["lighton_ocr", "deepseek_ocr2", "gemma4_unified"]


# Only the rows of a window or a state are handed over differently from one topology to the next.
@pytest.mark.parametrize(
    ("family", "topology"),
    [*product(HYBRIDS, TOPOLOGIES), *map(case, OTHERS, cycle(TOPOLOGIES))],
)
async def test_every_topology(tiny, family, topology):
    async with running_stack(tiny(family), topology=topology) as stack:
        for _ in range(2):
            answer = await check(stack, TWO_IMAGES, tokens=20)
        assert answer.usage.cached_tokens
        await stack.assert_nothing_held()


@pytest.mark.parametrize("family", HYBRIDS)
async def test_a_second_question_about_an_image_starts_near_its_end(tiny, family):
    picture = photo("chelsea", (280, 280))
    async with running_stack(tiny(family)) as stack:
        await check(stack, [message("user", "What is this? " * 9, [picture])], tokens=4)
        question = "Where was it taken?"
        usage = (await check(stack, [message("user", question, [picture])])).usage
        assert usage.prompt_tokens - usage.cached_tokens < len(question + "</s>\nassistant:") + 16


@pytest.mark.parametrize("family", [*HYBRIDS, *map(case, OTHERS)])
async def test_preempted_answers_stay_exact_and_outlive_their_worker(tiny, family):
    requests = [[message("user", f"Number {at}?", [WIDE])] for at in range(4)]
    options = {"temperature": 0, "max_tokens": 80, "min_tokens": 80}
    pool = {"kv_pool_tokens": 320 if "gemma" in family else 704 if "deepseek" in family else 160}
    async with fleet(tiny(family), [1, 1, 2], **pool) as ours:
        streams = [ours.client.stream(each, **options) for each in requests]
        opening = [await anext(streams[0]) for _ in range(3)]
        await crash(victim := await busy_one(ours.decode))
        [survivor] = set(ours.decode) - {victim}

        async def read(stream):
            return [response async for response in stream]

        responses = await asyncio.gather(*map(read, streams))
        assert survivor.describe().load.preemptions > 0
    responses[0][:0] = opening
    for each, messages in zip(responses, requests, strict=True):
        reference_for(ours.model).assert_parity(Answer.join(each), messages, 80, min_new_tokens=80)


async def test_a_windowed_layer_holds_and_hands_over_only_its_window(tiny):
    messages = [message("user", "Say it again. " * 60)]
    options = {"kv_pool_tokens": 1024, "max_batch_tokens": 32}
    async with running_stack(tiny("gemma4"), **options) as stack:
        prompt_blocks = -(-(await check(stack, messages)).usage.prompt_tokens // 16)
        decode = stack.decode.describe().load
    # The three windowed layers take two lanes, and 40 tokens lie in at most 4 blocks.
    assert decode.pools[0].total_rows < 1.5 * 1024 / 16
    assert prompt_blocks < decode.rows_received <= prompt_blocks + 2 * 4


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe", "qwen3_5_moe"])
async def test_logprobs_match_where_greedy_tokens_would_hide_a_soft_cap(tiny, family):
    async with running_stack(tiny(family)) as stack:
        answer = await stack.client.generate(TWO_IMAGES, seed=1, max_tokens=12, logprobs=3)
    reference_for(stack.model).assert_logprobs(answer, TWO_IMAGES, 3)


@pytest.mark.parametrize("family", ["gemma4_moe", "qwen3_5"])
async def test_in_bfloat16_a_hand_off_changes_nothing(tiny, family):
    """With one image, since a second might come late and move the edges of the chunks."""
    answers, messages = [], [message("user", "What?", [WIDE])]
    for topology in ("epd", "e+p+d"):
        async with running_stack(tiny(family), topology=topology, dtype="bfloat16") as stack:
            answers.append(await stack.client.generate(messages, seed=1, max_tokens=24))
    assert answers[0].token_ids == answers[1].token_ids


async def test_a_ticket_with_a_state_can_be_redeemed_twice(tiny):
    async with running_stack(tiny("qwen3_5")) as stack, ByHand(stack, TWO_IMAGES) as walk:
        request = await walk.decode_request(await walk.prefill_request())
        assert await walk.decode(request) == await walk.decode(request)


async def test_states_that_a_failed_step_has_moved_on_are_computed_again(tiny, monkeypatch):
    failures = []

    def failing_once(runner, batch, original=HfRunner.__call__):
        logits = original(runner, batch)
        if batch.query_lengths == [1, 1] and not failures:
            failures.append(batch)
            raise RuntimeError("out of memory")
        return logits

    requests = [[message("user", "What?", [each])] for each in (WIDE, TALL)]
    async with running_stack(tiny("qwen3_5")) as stack:
        monkeypatch.setattr(HfRunner, "__call__", failing_once)
        with paused(stack.decode.device.thread):
            answering = asyncio.gather(*(check(stack, each) for each in requests))
            await eventually(lambda: stack.decode.describe().load.active_requests == 2)
        await answering
        await stack.assert_nothing_held()
    assert failures
