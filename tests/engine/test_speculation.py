"""Drafts, right or wrong, change no answer. Here they come from an oracle that often lies."""

import asyncio
import random
import shutil

import pytest
from transformers import AutoTokenizer

from tests.support.pictures import photo
from tests.support.stack import busy_one, crash, fleet, running_stack
from triptych import message
from triptych.client import Answer
from triptych.engine.drafts.costs import DraftCosts
from triptych.engine.drafts.drafter import Draft
from triptych.runner import executor
from triptych.workers.backends import hf

ALWAYS = DraftCosts(base_tokens=1e6, fixed_steps=0, least_promise=0, most_sequences=64)
SCHEMA = {"type": "array", "items": {"enum": ["猫", "a", 7]}, "minItems": 12, "maxItems": 12}
LONG = {"max_tokens": 60, "min_tokens": 60}
OPTIONS = [
    {"temperature": 0, "logprobs": 2, **LONG},
    {"seed": 11, "presence_penalty": 1, "repetition_penalty": 1.3, "top_p": 0.9, **LONG},
    {"seed": 6, "json_schema": SCHEMA},
    {"temperature": 0, "no_repeat_ngram_size": 2, "max_tokens": 41},
    {"seed": 2, "stop_token_ids": list(range(0, 256, 16)), "min_tokens": 20},
]


def question(number):
    return [message("user", f"What is number {number}?", [photo(size=(32, 32))], "low")]


def ask_all(client):
    return asyncio.gather(*(client.generate(question(n), **each) for n, each in enumerate(OPTIONS)))


@pytest.fixture
def known(monkeypatch):
    """Answers that the oracle drafts from, with about one token in six made wrong."""
    answers, rng = [], random.Random(0)

    class Oracle(hf.Drafter):
        def __init__(self, transcript, *others):
            super().__init__(transcript, *others)
            self.transcript = transcript

        def promise(self):
            return rng.random() > 0.1  # so that overlapped steps come between

        def draft(self, most_tokens, least_chance):
            so_far = self.transcript.token_ids[self.transcript.prompt_length :]
            ids = [each.token_ids for each in answers if each.token_ids[: len(so_far)] == so_far]
            rest = [*(ids[0][len(so_far) :] if ids else []), 1, 2, 3]
            draft = rest[: min(most_tokens, rng.randrange(24))]
            return Draft([abs(each - (rng.random() < 1 / 6)) for each in draft], len(draft))

    monkeypatch.setattr(hf, "Drafter", Oracle)
    monkeypatch.setattr(hf, "draft_costs", lambda *_: ALWAYS)
    return answers


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (
            theirs.token_ids,
            theirs.text,
            theirs.finish_reason,
        )
        assert [token.index for token in ours.tokens] == list(range(len(ours.tokens)))
        logprobs = [[token.logprob.logprob for token in each.tokens] for each in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


@pytest.mark.parametrize("family", ["qwen3_vl", "llava_next", "gemma4", "qwen3_5"])
async def test_answers_and_what_they_cache_are_unchanged(tiny, family, known):
    async with running_stack(tiny(family), topology="epd", speculation=False) as plain:
        known += await ask_all(plain.client)
        turns = [*question(0), known[0].to_message(), message("user", "And then?")]
        second = await plain.client.generate(turns, **OPTIONS[0])
        assert plain.decode.describe().load.drafted_tokens == 0
    async with running_stack(tiny(family), topology="epd") as stack:
        assert_same(await ask_all(stack.client), known)
        assert_same([await stack.client.generate(turns, **OPTIONS[0])], [second])
        load = stack.decode.describe().load
        assert 60 < load.accepted_tokens < load.drafted_tokens
        await stack.assert_nothing_held()


@pytest.mark.parametrize(("family", "pool"), [("qwen3_vl", 224), ("gemma4", 400)])
async def test_under_preemption(tiny, family, pool, known):
    async with running_stack(tiny(family), speculation=False) as plain:
        known += await asyncio.gather(
            *(plain.client.generate("Hi", seed=seed, **LONG) for seed in range(8))
        )
    small = {"kv_pool_tokens": pool, "max_batch_tokens": 64}
    async with running_stack(tiny(family), decode=small) as stack:
        asking = (stack.client.generate("Hi", seed=seed, **LONG) for seed in range(8))
        assert_same(await asyncio.gather(*asking), known)
        load = stack.decode.describe().load
        assert load.preemptions
        assert load.accepted_tokens
        await stack.assert_nothing_held()


async def test_a_prediction_may_spell_a_token_that_the_model_lacks(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(folder)
    text = "abcdefghijklmnopqrstuvwxyz0123456789"
    async with running_stack(str(folder), topology="pd") as stack:
        answer = await stack.client.generate("Hi", regex=f"{text}ABC", prediction=f"{text}<extra>")
    assert answer.text == f"{text}ABC"
    assert answer.usage.accepted_prediction_tokens


async def test_through_a_failover(stack, known):
    options = {"seed": 3, "max_tokens": 400, "min_tokens": 400, "logprobs": 0}
    known.append(await stack.client.generate(question(0), **options))
    async with fleet(stack.model, [1, 1, 2]) as ours:
        stream = ours.client.stream(question(0), **options)
        responses = [await anext(stream) for _ in range(5)]
        await crash(await busy_one(ours.decode))
        assert_same([Answer.join(responses + [each async for each in stream])], known)
        assert all(each.describe().load.accepted_tokens for each in ours.decode)


async def test_an_error_while_drafts_are_verified_loses_nothing(tiny, known, monkeypatch):
    def failing(self, *arguments, original=executor.DeviceExecutor._sample):
        if rng.random() < 0.2:
            raise MemoryError
        return original(self, *arguments)

    rng = random.Random(0)
    async with running_stack(tiny("qwen3_5_shallow"), topology="epd") as stack:
        known += await ask_all(stack.client)
        monkeypatch.setattr(executor.DeviceExecutor, "_sample", failing)
        assert_same(await ask_all(stack.client), known)
