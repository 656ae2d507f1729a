"""No block is computed or moved twice. Shown by counters, with the parity rule throughout."""

import asyncio
from contextlib import contextmanager

import pytest
from PIL import Image

from tests.support.by_hand import ByHand
from tests.support.checkpoints import FAMILIES, case
from tests.support.pictures import data_url, photo
from tests.support.reference import reference_for
from tests.support.stack import WORKERS, eventually, fleet, paused, refused, running_stack
from triptych import message
from triptych import v1 as pb
from triptych.runner import executor
from triptych.workers.backends.hf import HfBackend

RULES = "Follow the rules. " * 3
CAT = [message("user", "What is this? Look closely.", [photo("chelsea")])]
LONG_QUESTION = "Tell me more. " * 25  # too long a tail for decode
COUNTERS = ("tiles_encoded", "tokens_computed", "rows_received")


async def check(stack, messages, tokens=12, **options):
    answer = await stack.client.generate(messages, temperature=0, max_tokens=tokens, **options)
    reference_for(stack.model).assert_parity(answer, messages, tokens)
    return answer


@contextmanager
def counting(stack):
    """Fills in what each worker's counters gained, as "role counter"."""

    def read():
        loads = {role: getattr(stack, role).describe().load for role in WORKERS}
        return {f"{role} {name}": getattr(loads[role], name) for role in loads for name in COUNTERS}

    before, gains = read(), {}
    yield gains
    gains |= {name: now - before[name] for name, now in read().items() if now != before[name]}


async def test_red_then_blue_then_red(stack):
    def asking(colour, question):
        picture = Image.new("RGB", (112, 112), colour)
        return [message("system", RULES), message("user", question, [picture])]

    red = await check(stack, asking("red", "What colour? Think it over."))
    blue = await check(stack, asking("blue", "What colour? Think it over."))
    request = pb.PrepareRequest(messages=asking("red", ""))
    [span] = (await stack.stub("gateway").Prepare(request)).prompt.images[0].spans
    assert (red.usage.cached_tokens, blue.usage.cached_tokens) == (0, span.start // 16 * 16)

    await stack.stub("encoder", "Worker").ClearCache(pb.ClearCacheRequest())
    with counting(stack) as gains:
        again = await check(stack, asking("red", "What colour? Think it over." + LONG_QUESTION))
    usage = again.usage
    assert usage.cached_tokens >= span.start + span.count
    assert gains == {  # the image is neither encoded nor transferred
        "prefill tokens_computed": usage.prompt_tokens - usage.cached_tokens,
        "decode rows_received": -(-(usage.prompt_tokens - usage.cached_tokens) // 16),
        "decode tokens_computed": usage.completion_tokens - 1,
    }


@pytest.mark.parametrize("family", [*map(case, FAMILIES)])
async def test_a_follow_up_runs_on_decode_and_reuses_the_answer_too(tiny, family):
    async with running_stack(tiny(family)) as stack:
        first = await stack.client.generate(CAT, regex=" [a-z]{47}", temperature=0)
        follow_up = [*CAT, message("assistant", first.text[1:]), message("user", "Sure?")]
        with counting(stack) as gains:
            usage = (await check(stack, follow_up, tokens=24)).usage
        assert usage.cached_tokens > first.usage.prompt_tokens + 32
        tail = usage.prompt_tokens - usage.cached_tokens
        assert gains == {"decode tokens_computed": tail + usage.completion_tokens - 1}

        # With a new image it needs prefill, whose cached prefix ends inside the first turn.
        with counting(stack) as gains:
            await check(stack, [*follow_up[:2], message("user", "And?", [photo("coffee")])])
        assert gains["prefill tokens_computed"] > 48
        await stack.assert_nothing_held()


async def test_a_prefix_that_ends_inside_an_image_moves_only_the_rest(stack):
    messages = [message("user", "What?", [photo(size=(280, 280))])]
    await check(stack, messages)
    for worker in (stack.prefill, stack.decode):  # evict all but the first three blocks
        blocks = worker._pools[-1].allocator
        blocks.release(blocks.allocate(blocks.free - 3))
    with counting(stack) as gains:
        assert (await check(stack, messages)).usage.cached_tokens == 48
    assert gains["prefill rows_received"] == 100 - (48 - len("user: ") - 1)


async def test_a_tail_is_read_within_a_budget_while_others_decode(stack, monkeypatch):
    steps, pack = [], executor.pack

    def recording_pack(chunks, *rest):
        steps.append([chunk.end - chunk.start for chunk in chunks])
        return pack(chunks, *rest)

    opening = [message("user", RULES * 3)]
    await check(stack, opening)
    stream = stack.client.stream("Hi", max_tokens=900, ignore_eos=True)
    await anext(stream), await anext(stream)
    monkeypatch.setattr(executor, "pack", recording_pack)
    await check(stack, [*opening, message("assistant", "Yes."), message("user", "x" * 150)])
    await stream.aclose()
    assert max(map(sum, steps)) == 1 + 24
    assert steps.count([1, 24]) >= 6


@pytest.mark.parametrize("question", ["Sure?", LONG_QUESTION], ids=["decode", "prefill"])
async def test_an_eviction_after_the_look_up_costs_only_time(stack, monkeypatch, question):
    def forgetful(backend, prompt, original=HfBackend.match_prefix):
        cached = original(backend, prompt)
        backend._kv.allocator.forget_all()
        return cached

    await check(stack, CAT)
    monkeypatch.setattr(HfBackend, "match_prefix", forgetful)
    later = [*CAT, message("assistant", "A cat."), message("user", question)]
    with counting(stack) as gains:
        answer = await check(stack, later)
    assert (
        gains["prefill tokens_computed"] == answer.usage.prompt_tokens - answer.usage.cached_tokens
    )


async def test_a_miss_is_a_typed_error(stack):
    async with ByHand(stack, CAT) as walk:
        prompt = walk.prepared.prompt
        with refused("OUT_OF_RANGE", "has no embeddings"):
            await stack.stub("prefill").Prefill(pb.PrefillRequest(prompt=prompt, images=[{}]))
        with refused("OUT_OF_RANGE", "has no embeddings"):
            await walk.decode(pb.DecodeRequest(prompt=prompt))


async def test_salts_keep_tenants_apart_and_usage_says_what_was_cached(stack):
    image = {"type": "image_url", "image_url": {"url": data_url(photo())}}
    request = {"messages": [{"role": "user", "content": [image, RULES]}], "max_tokens": 2}

    async def cached(salt):
        response = await stack.http.post(
            "/v1/chat/completions", json=request | {"cache_salt": salt}
        )
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [await cached(salt) > 0 for salt in (None, "a", "b", "a", None)] == [0, 0, 0, 1, 1]
    assert (await stack.http.post("/cache/clear")).json() == {"workers": 3}
    assert await cached("a") == 0


async def test_a_caller_cannot_cache_one_image_under_anothers_key(stack):
    cup = [message("user", "What is this? Look closely.", [photo("coffee")])]
    async with ByHand(stack, CAT) as cat_walk, ByHand(stack, cup) as cup_walk:
        request, key = await cup_walk.prefill_request(), cat_walk.prepared.prompt.images[0].key
        decode = await cup_walk.decode_request(request)
        request.prompt.images[0].key = decode.prompt.images[0].key = key
        with refused("INVALID_ARGUMENT", "another image"):
            await stack.stub("prefill").Prefill(request)
        with refused("INVALID_ARGUMENT", "another prompt"):
            await cup_walk.decode(decode)
        request.images[0].segments[0].ticket.embedding.image_key = key
        with refused("INVALID_ARGUMENT", "differs from the one that was issued"):
            await stack.stub("prefill").Prefill(request)

        request = await cat_walk.prefill_request()  # the right rows, in the wrong order
        head, tail = request.images[0].segments[0], request.images[0].segments.add()
        tail.CopyFrom(head)
        head.rows.start = head.rows.count = head.spans[0].count = 6
        tail.rows.count = tail.spans[0].count = 6
        tail.spans[0].start += 6
        with refused("INVALID_ARGUMENT", "in order"):
            await stack.stub("prefill").Prefill(request)

        request.prompt.images[0].key = ""  # allowed, and never cached
        assert [(await stack.stub("prefill").Prefill(request)).cached_tokens for _ in "ab"] == [
            0,
            0,
        ]
    assert (await check(stack, CAT)).usage.cached_tokens == 0


async def test_a_cancelled_prefill_caches_nothing_from_rows_that_it_gave_up(stack):
    with paused(stack.prefill.device.thread):
        doomed = asyncio.create_task(stack.client.generate(CAT))
        await eventually(lambda: stack.prefill.device.thread._work_queue.qsize())
        doomed.cancel()
        await eventually(lambda: not stack.prefill.describe().load.active_requests)
        stack.prefill._pools[0].rows[:64] = 0  # as the next request's transfer would
    await stack.assert_nothing_held()
    await check(stack, CAT)


async def test_n_answers_read_the_prompt_once(stack):
    with counting(stack) as gains:
        answer = await stack.client.generate([message("user", LONG_QUESTION)], n=4, max_tokens=2)
    assert gains["prefill tokens_computed"] <= answer.usage.prompt_tokens + 3 * 16


async def test_routing_prefers_the_holder_and_gives_way_to_load(stack):
    def computed(workers):
        return [each.describe().load.tokens_computed for each in workers]

    async with fleet(stack.model, [1, 2, 2]) as ours:
        openings = [[message("user", f"{at}. {LONG_QUESTION}")] for at in range(3)]
        for opening in openings:
            await check(ours, opening)
        assert all(computed(ours.prefill)) and all(computed(ours.decode))  # noqa: PT018
        for question in ("Sure?", "y" * 300):
            for opening in openings:
                later = [*opening, message("assistant", "No."), message("user", question)]
                assert (await check(ours, later)).usage.cached_tokens > len(LONG_QUESTION)

        with paused(ours.decode[0].device.thread), paused(ours.decode[1].device.thread):
            crowd = []
            for count in range(1, 15):
                crowd.append(asyncio.create_task(check(ours, openings[0])))
                await eventually(
                    lambda count=count: (
                        sum(each.describe().load.active_requests for each in ours.decode) == count
                    )
                )
            assert all(each.describe().load.active_requests for each in ours.decode)
        await asyncio.gather(*crowd)
