"""`/v1/completions`, and the log probabilities of a prompt."""

import openai
import pytest
import torch

from tests.support.pictures import photo
from tests.support.reference import assert_same_tokens, reference_for
from tests.support.stack import running_stack
from triptych import TriptychError

PROMPTS = ["Once upon a time", "The café by the sea. " * 6]


@pytest.fixture(scope="module")
async def llama(tiny):
    async with running_stack(tiny("llama"), topology="p+d", max_batch_tokens=48) as stack:
        yield stack
        await stack.assert_nothing_held()


@pytest.fixture
async def complete(llama):
    async with openai.AsyncOpenAI(base_url=f"{llama.gateway.url}/v1", api_key="none") as sdk:
        yield lambda **body: sdk.completions.create(model=llama.model, **body)


async def assert_scores_prompts(stack):
    """Twice, since the second time its prefix could be cached."""
    reference = reference_for(stack.model)
    for text in PROMPTS * 2:
        token_ids = reference.tokenizer(text)["input_ids"]
        answer = await stack.client.generate(text, raw=True, prompt_logprobs=2, max_tokens=3)
        assert [each.id for each in answer.prompt_tokens] == token_ids
        assert not answer.prompt_tokens[0].HasField("logprob")
        steps = reference.prompt_logprobs(token_ids)
        for token, expected in zip(answer.prompt_tokens[1:], steps, strict=True):
            reported = [token.logprob, *token.top_logprobs]
            assert [each.id for each in reported] == [token.id, *expected.topk(2).indices.tolist()]
            assert all(abs(each.logprob - expected[each.id]) < 1e-3 for each in reported)


async def test_a_prompts_logprobs(llama, stack):
    await assert_scores_prompts(llama)
    await assert_scores_prompts(stack)
    with pytest.raises(TriptychError, match="text"):
        await stack.client.generate("What?", images=[photo()], prompt_logprobs=1)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4"])
async def test_a_prompts_logprobs_on_transformers_layers(tiny, family):
    topology = "epd" if family == "gemma4" else "pd"
    async with running_stack(tiny(family), topology=topology, max_batch_tokens=48) as stack:
        await assert_scores_prompts(stack)


async def test_text_and_tokens_are_carried_on_as_by_generate(llama, complete):
    reference = reference_for(llama.model)
    token_ids = reference.tokenizer(PROMPTS)["input_ids"]
    by_text = await complete(prompt=PROMPTS, temperature=0, n=2)
    by_tokens = await complete(prompt=token_ids, temperature=0, n=2)
    assert by_text.choices == by_tokens.choices
    assert [each.index for each in by_text.choices] == [0, 1, 2, 3]
    assert by_text.usage.prompt_tokens == sum(map(len, token_ids))
    for text, own, choice in zip(PROMPTS, token_ids, by_text.choices[1::2], strict=True):
        answer = await llama.client.generate(text, raw=True, temperature=0, max_tokens=16)
        expected = reference.generate({"input_ids": torch.tensor([own])}, 16)
        assert_same_tokens(answer.token_ids, *expected)
        assert choice.text == answer.text


async def test_echo_scores_a_text_as_a_harness_asks(llama, complete):
    reference = reference_for(llama.model)
    token_ids = reference.tokenizer(PROMPTS[0])["input_ids"]
    expected = reference.prompt_logprobs(token_ids)[range(len(token_ids) - 1), token_ids[1:]]
    reply = await complete(prompt=PROMPTS[0], echo=True, logprobs=1, max_tokens=0)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason) == (PROMPTS[0], "length")
    assert reply.usage.completion_tokens == 0
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
    offsets = zip(choice.logprobs.tokens[1:], choice.logprobs.text_offset[1:], strict=True)
    assert all(choice.text[at:].startswith(token) for token, at in offsets)

    options = {"extra_body": {"prompt_logprobs": 0}, "max_tokens": 1}
    [choice] = (await complete(prompt=token_ids, **options)).choices
    pairs = zip(choice.prompt_logprobs[1:], token_ids[1:], strict=True)
    ours = [entries[str(token)]["logprob"] for entries, token in pairs]
    assert ours == pytest.approx(expected.tolist(), abs=1e-3)


async def test_a_stream_adds_up_to_the_whole(complete):
    body = {"prompt": PROMPTS, "seed": 3, "echo": True, "logprobs": 1}
    whole = await complete(**body)
    stream = await complete(**body, stream=True, stream_options={"include_usage": True})
    *chunks, last = [each async for each in stream]
    assert last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        pieces = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(each.text for each in pieces) == choice.text
        assert [at for each in pieces for at in each.logprobs.text_offset] == (
            choice.logprobs.text_offset
        )
        assert pieces[-1].finish_reason == choice.finish_reason


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": []}, "prompts"),
        ({"prompt": "", "add_special_tokens": False}, "empty"),
        ({"prompt": [99999]}, "99999"),
        ({"prompt": ["a", "b" * 2000]}, "prompt 1"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "prompt_logprobs": 500}, "--max-logprobs"),
    ],
)
async def test_a_bad_request_names_its_cause(llama, body, cause):
    reply = await llama.http.post("/v1/completions", json=body)
    assert (reply.status_code, cause in reply.text) == (400, True), reply.text
