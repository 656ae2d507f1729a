"""A request's `n` answers share one prefill, and cannot overload the workers by themselves."""

import pytest

from tests.support.pictures import photo
from tests.support.stack import running_stack
from triptych import TriptychError, message

LONG = "The cat sat on the mat. " * 20
SEEDED = {"temperature": 1, "max_tokens": 4, "min_tokens": 4}


@pytest.fixture(scope="module")
async def tight(tiny):
    """Its queues hold two of the long prompts, and its KV pools four."""
    limits = {"max_queued_tokens": 1100, "kv_pool_tokens": 2200, "max_response_tokens": 1000}
    async with running_stack(tiny("qwen2_5_vl"), **limits) as stack:
        yield stack


async def counted(stack, name):
    lines = (await stack.http.get("/metrics")).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@pytest.mark.parametrize("images", [[], [photo()]], ids=["text", "image"])
async def test_128_answers_take_one_prefill_and_no_retry(tight, images):
    asking = [message("user", "Look.", images), message("assistant", LONG), message("user", "And?")]
    for prefills in (1, 0):  # the second time, decode has the conversation already
        before = tight.prefill.describe().load.tokens_computed
        answer = await tight.client.generate(asking, n=128, seed=0, **SEEDED)
        computed = tight.prefill.describe().load.tokens_computed - before
        assert computed == prefills * answer.usage.prompt_tokens
    assert await counted(tight, "triptych_retries_total") == 0
    await tight.assert_nothing_held()

    await tight.clear_caches()
    alone = await tight.client.generate(asking, seed=127, **SEEDED)
    assert answer.others[-1].token_ids == alone.token_ids != answer.token_ids
    await tight.clear_caches()


async def test_answers_that_end_at_prefill_take_turns_too(tight):
    answer = await tight.client.generate(LONG, n=64, max_tokens=1, cache_salt="short")
    assert answer.usage.completion_tokens == 64
    assert await counted(tight, "triptych_retries_total") == 0


async def test_all_answers_together_have_a_budget(tight):
    with pytest.raises(TriptychError, match="--max-response-tokens"):
        await tight.client.generate("Hi", n=10, logprobs=9, max_tokens=11)
    answer = await tight.client.generate("Hi", n=10, logprobs=9, ignore_eos=True)
    assert (answer.usage.completion_tokens, answer.finish_reason) == (100, "length")
