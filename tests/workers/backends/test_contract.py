"""What both back ends promise, through the gateway and three services."""

import asyncio
import signal
from contextlib import aclosing

import pytest

from tests.gateway.api.test_completions import assert_scores_prompts
from tests.models.test_adapters_by_request import assert_all_at_once
from tests.scaling.loads import assert_backlog_names
from tests.support import clips
from tests.support.adapters import lora_modules, save_several
from tests.support.builders.parts import CONTEXT_TOKENS
from tests.support.by_hand import ByHand
from tests.support.pictures import photo
from tests.support.processes import is_gone
from tests.support.reference import reference_for
from tests.support.stack import beside, eventually, refused, running_stack
from triptych import Answer, TriptychError, message
from triptych import v1 as pb
from triptych_gateway.fleet.replica import REFRESH_SECONDS

pytestmark = pytest.mark.timeout(900)

WIDE, TALL = photo("chelsea", (200, 90)), photo("rocket", (70, 180))
HELLO = [message("user", "Hello")]
TWO_IMAGES = [message("user", "What differs?", [WIDE, TALL])]
LONG = {"max_tokens": 700, "ignore_eos": True}


async def check(stack, messages, tokens=32):
    answer = await stack.client.generate(messages, temperature=0, max_tokens=tokens)
    reference_for(stack.model).assert_parity(answer, messages, tokens)
    return answer


@pytest.mark.parametrize("images", [[], [WIDE], [WIDE, TALL]], ids=len)
async def test_parity(stack, images):
    await check(stack, [message("user", "What is this?", images)], tokens=64)


async def test_video_and_audio(stack, shared_stack):
    encoders = shared_stack.prefill.checkpoint.family.encoders
    media = {"images": [TALL], "videos": [clips.video(frames=4)], "audios": [clips.audio(0.5)]}
    for name, modality in (("videos", pb.MODALITY_VIDEO), ("audios", pb.MODALITY_AUDIO)):
        if modality not in encoders:
            del media[name]
    messages = [message("user", "What happens?", **media)]
    answer = await stack.client.generate(messages, temperature=0, max_tokens=8, logprobs=2)
    reference_for(stack.model).assert_parity(answer, messages, 8)
    reference_for(stack.model).assert_logprobs(answer, messages, 2)


async def test_two_images_of_one_size_under_the_same_text(stack):
    cat, cup, cat_again = [
        await check(stack, [message("user", "What?", [photo(name)])])
        for name in ("chelsea", "coffee", "chelsea")
    ]
    assert cat.token_ids == cat_again.token_ids != cup.token_ids


async def test_a_prefix_is_cached_though_a_later_image_differs(stack):
    def conversation(last):
        return [message("user", "A long question. " * 4, [WIDE]), message("user", "And?", [last])]

    await check(stack, conversation(TALL), tokens=4)
    assert (await check(stack, conversation(photo("coffee")), tokens=4)).usage.cached_tokens >= 64


async def test_the_prefix_cache_its_salt_and_clearing_it(stack):
    """By a next turn, since a recurrent state is saved only at the end of SGLang's prompt."""
    next_turn = [*TWO_IMAGES, message("assistant", "Cats."), message("user", "Sure?")]

    async def usage(messages, salt=None):
        answer = await stack.client.generate(messages, temperature=0, max_tokens=8, cache_salt=salt)
        reference_for(stack.model).assert_parity(answer, messages, 8)
        return answer.usage

    first, second = await usage(TWO_IMAGES), await usage(next_turn)
    assert first.cached_tokens == 0
    assert second.cached_tokens >= first.prompt_tokens // 16 * 16 > 0
    assert (await usage(next_turn, "a")).cached_tokens == 0
    await stack.client.clear_caches()
    assert (await usage(next_turn)).cached_tokens == 0


@pytest.mark.parametrize("stage", ["prefill", "decode"])
async def test_the_backlog_names_the_stage_that_a_load_leans_on(stack, stage):
    await assert_backlog_names(stack, stage, callers=4)


async def test_six_requests_at_once(stack):
    requests = [
        [message("user", "Tell me. " * (1 + 5 * at), [WIDE, TALL][: at % 3])] for at in range(6)
    ]
    await asyncio.gather(*(check(stack, messages) for messages in requests))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.2, "top_k": 40, "top_p": 0.9, "seed": -3, "max_tokens": 40},
        {"temperature": 0, "repetition_penalty": 1.8, "max_tokens": 40},
        {"seed": 1, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 1, "max_tokens": 40},
        {"seed": 2, "logit_bias": {70: 6}, "stop_token_ids": [70], "n": 3, "max_tokens": 700},
        {"seed": 3, "regex": "[a-c]{80}", "stop": "ab", "max_tokens": 700},
        {"seed": 4, "json_schema": {"enum": ["yes", "no"]}, "max_tokens": 700},
        {"temperature": 0, "max_tokens": 1},
        {"seed": 5, "reasoning_budget": {"tokens": 5, "end_token_id": 70}, "max_tokens": 12},
        {"temperature": 100, "seed": 1, "max_tokens": 700},
        {"temperature": 100, "seed": 1, "max_tokens": 300, "min_tokens": 300},
        {"temperature": 100, "seed": 1, "max_tokens": 300, "ignore_eos": True},
    ],
    ids=lambda options: " ".join(options),
)
async def test_sampling_and_stopping_mean_the_same(stack, shared_stack, options):
    await shared_stack.clear_caches()
    ours, plain = [
        await each.client.generate(TWO_IMAGES, **options) for each in (stack, shared_stack)
    ]
    assert (ours.token_ids, ours.text, ours.usage) == (plain.token_ids, plain.text, plain.usage)
    assert ours.finish_reason == plain.finish_reason
    if "qwen2_5_vl" in stack.model:  # these were chosen for it
        assert ours.finish_reason == ("stop" if options["max_tokens"] == 700 else "length")


async def test_logprobs(stack):
    answer = await stack.client.generate(TWO_IMAGES, logprobs=3, max_tokens=16, seed=1)
    reference_for(stack.model).assert_logprobs(answer, TWO_IMAGES, 3)


async def test_a_prompts_logprobs(stack):
    await assert_scores_prompts(stack)


async def test_an_embedding_file(stack):
    plain = await check(stack, TWO_IMAGES)
    messages = [message("user", "What differs?", [await stack.client.embed(WIDE), TALL])]
    answer = await stack.client.generate(messages, temperature=0, max_tokens=32)
    assert answer.token_ids == plain.token_ids


async def test_an_answer_may_fill_the_context(stack):
    answer = await stack.client.generate("x" * 930, ignore_eos=True)
    assert answer.usage.prompt_tokens + answer.usage.completion_tokens == CONTEXT_TOKENS


async def test_the_stages_carry_on_an_answer_that_holds_the_image_token(stack, shared_stack):
    family = shared_stack.prefill.checkpoint.family
    so_far = [7, getattr(family.config, "vision_start_token_id", 8), family.images.token_id, 9]

    async def carry_on(each):
        async with ByHand(each, TWO_IMAGES, max_tokens=20) as walk:
            request = await walk.prefill_request()
            request.generated_token_ids.extend(so_far)
            return await walk.prefill_and_decode(request)

    assert await carry_on(stack) == await carry_on(shared_stack)


async def test_a_prompt_that_nearly_fills_the_decode_pool(stack):
    context = stack.decode.describe().capabilities.max_context_tokens
    answer = await check(stack, [message("user", "a" * (context - 100))], tokens=8)
    assert context - 100 < answer.usage.prompt_tokens < context


async def test_answers_that_outgrow_the_decode_pool_together(stack):
    options = {"max_tokens": 600, "min_tokens": 600, "seed": 1}
    alone = await stack.client.generate(TWO_IMAGES, **options)
    before = [each.describe().load for each in (stack.prefill, stack.decode)]
    together = await asyncio.gather(
        *(stack.client.generate(TWO_IMAGES, cache_salt=salt, **options) for salt in "abc")
    )
    assert stack.prefill.describe().load.batches > before[0].batches
    assert stack.decode.describe().load.preemptions > before[1].preemptions
    assert [each.token_ids for each in together] == [alone.token_ids] * 3


async def test_a_cancel_stops_decode(stack):
    steps = stack.decode.describe().load.batches
    async with aclosing(stack.client.stream(TWO_IMAGES, **LONG)) as stream:
        for _ in range(5):
            await anext(stream)
    await stack.assert_nothing_held()
    assert 0 < stack.decode.describe().load.batches - steps < LONG["max_tokens"] / 2
    await check(stack, TWO_IMAGES)


@pytest.mark.parametrize("frozen", ["prefill", "decode"])
async def test_a_cancel_during_the_hand_off_frees_both_sides(stack, frozen):
    worker = getattr(stack, frozen).process
    worker.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stack.client.generate(TWO_IMAGES, **LONG), 1)
    finally:
        worker.send_signal(signal.SIGCONT)
    await stack.assert_nothing_held()
    await check(stack, TWO_IMAGES)


async def test_a_refusal_at_prefill_frees_decode(stack):
    with pytest.raises(TriptychError, match=r"prefill .*--embedding-pool-tokens") as raised:
        await stack.client.generate("What?", images=[photo(size=(500, 500))])
    assert raised.value.code == "INVALID_ARGUMENT"
    await stack.assert_nothing_held()
    await check(stack, HELLO)


async def test_the_other_kind_of_hand_off_is_refused(stack, backend):
    kind = {"hf": "rendezvous", "sglang": "ticket"}[backend]
    async with ByHand(stack, HELLO) as walk:
        request = pb.DecodeRequest(prompt=walk.prepared.prompt, handoff={kind: {}})
        with refused("INVALID_ARGUMENT", f"takes no {kind}"):
            await walk.decode(request)


async def test_only_workers_of_one_back_end_are_paired(stack, shared_stack, backend):
    workers = {"encoder": stack.encoder, "prefill": shared_stack.prefill, "decode": stack.decode}
    async with running_stack(stack.model, running=workers) as mixed:
        status = await mixed.client.status()
    assert status.ready == (backend == "hf")
    assert status.ready or "BACKEND_HF, not BACKEND_SGLANG" in status.problem


async def test_a_killed_decode_leaves_no_process_and_its_answers_go_on_after_a_restart(stack):
    options = {"seed": 1, "max_tokens": 150, "min_tokens": 150, "frequency_penalty": 0.5}
    expected, children = await stack.client.generate(TWO_IMAGES, **options), stack.decode.children()
    stream = stack.client.stream(TWO_IMAGES, **options)
    responses = [await anext(stream) for _ in range(3)]
    stack.decode.process.send_signal(signal.SIGSTOP)
    handing_off = asyncio.create_task(stack.client.generate(TWO_IMAGES, **options))
    await asyncio.sleep(1)
    stack.decode.process.kill()
    await eventually(lambda: not stack.held("encoder", "prefill") and all(map(is_gone, children)))

    await asyncio.to_thread(stack.decode.restart)
    responses += [response async for response in stream]
    assert Answer.join(responses).token_ids == (await handing_off).token_ids == expected.token_ids


async def test_a_frozen_engine_is_noticed_and_rejoins(stack):
    """On SGLang only the engine's processes freeze, and the worker's own still answers."""
    options = {"seed": 2, "max_tokens": 150, "min_tokens": 150}
    expected = await stack.client.generate(TWO_IMAGES, **options)
    asking = asyncio.create_task(stack.client.generate(TWO_IMAGES, **options))
    await eventually(lambda: stack.held("decode"))
    frozen = stack.decode.children() or [stack.decode.process]
    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    try:
        await stack.until_unhealthy()
    finally:
        for process in frozen:
            process.send_signal(signal.SIGCONT)
    assert (await asking).token_ids == expected.token_ids


async def test_a_worker_that_freezes_while_unused_is_noticed(stack):
    await asyncio.sleep(2 * REFRESH_SECONDS)
    stack.prefill.process.send_signal(signal.SIGSTOP)
    try:
        assert "no prefill worker is ready" in await stack.until_unhealthy()
    finally:
        stack.prefill.process.send_signal(signal.SIGCONT)
    await check(stack, HELLO)


async def test_more_adapters_than_slots_beside_the_base_model(stack, tmp_path):
    adapters = save_several(stack.model, tmp_path)
    async with beside(stack, lora_modules=lora_modules(adapters), recovery_seconds=600) as front:
        answers = await assert_all_at_once(front, adapters)
        assert not any(each.usage.cached_tokens for each in answers)
