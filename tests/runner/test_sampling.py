"""Penalties, bias, logprobs, stops and `n`, against transformers and on both fronts."""

import pytest
import torch

from tests.support.pictures import data_url, photo
from tests.support.reference import reference_for
from triptych import message

CAT = [message("user", "What is this?", [photo("chelsea")])]
GREEDY = {"temperature": 0, "max_tokens": 32}
LETTERS = {"regex": "[a-z]{40}", "temperature": 0}  # text that is easy to cut stop strings from


async def test_presence_and_frequency_penalties_count_the_answer_alone(stack):
    reference = reference_for(stack.model)
    start = reference.inputs(CAT)["input_ids"].shape[1]

    def openai_penalties(token_ids, scores):
        counts = torch.bincount(token_ids[0, start:], minlength=scores.shape[1])
        return scores + 1.5 * (counts > 0) - 0.4 * counts

    options = {"presence_penalty": -1.5, "frequency_penalty": 0.4, "temperature": 0}
    answer = await stack.client.generate(CAT, max_tokens=64, **options)
    reference.assert_parity(answer, CAT, 64, logits_processor=[openai_penalties])
    assert answer.token_ids[:32] != (await stack.client.generate(CAT, **GREEDY)).token_ids


async def test_logit_bias(stack):
    plain = await stack.client.generate(CAT, **GREEDY)
    bias = {plain.token_ids[0]: -100.0, plain.token_ids[3]: -2.5, 70: 3.0}
    answer = await stack.client.generate(CAT, logit_bias=bias, **GREEDY)
    assert plain.token_ids[0] not in answer.token_ids
    as_sequences = [[[each], value] for each, value in bias.items()]
    reference_for(stack.model).assert_parity(answer, CAT, 32, sequence_bias=as_sequences)


async def test_logprobs_are_the_models_own(stack):
    answer = await stack.client.generate(CAT, logprobs=3, max_tokens=16, temperature=2, seed=1)
    reference_for(stack.model).assert_logprobs(answer, CAT, 3)


async def test_logprobs_spell_the_text(stack):
    answer = await stack.client.generate("Hi", regex="猫 é", logprobs=0)
    *letters, end = [token.logprob.utf8 for token in answer.tokens]
    assert (b"".join(letters).decode(), end) == (answer.text, b"</s>") == ("猫 é", b"</s>")


@pytest.mark.parametrize("index", [0, 6])
async def test_a_stop_token_adds_no_text_and_outranks_ignore_eos(stack, index):
    plain = await stack.client.generate(CAT, **GREEDY)
    stop = plain.token_ids[index]
    kept = plain.token_ids[: plain.token_ids.index(stop)]
    answer = await stack.client.generate(CAT, stop_token_ids=[stop], ignore_eos=True, **GREEDY)
    assert (answer.token_ids, answer.finish_reason) == ([*kept, stop], "stop")
    assert answer.text == reference_for(stack.model).processor.tokenizer.decode(kept)
    later = await stack.client.generate(CAT, stop_token_ids=[stop], min_tokens=20, **GREEDY)
    assert stop not in later.token_ids[:20]


async def test_stop_strings(stack):
    text = (await stack.client.generate(CAT, **LETTERS)).text
    for start in (0, 10):  # across the hand-off, and later
        stop = text[start : start + 3]
        answer = await stack.client.generate(CAT, stop=["?", stop], **LETTERS)
        assert (answer.text, answer.finish_reason) == (text[: text.index(stop)], "stop")
        assert answer.usage.completion_tokens == text.index(stop) + 3
    near_miss = await stack.client.generate(CAT, stop=text[10:13] + "?", **LETTERS)
    assert near_miss.text == text
    cut = await stack.client.generate(CAT, stop=text[8:14], max_tokens=12, **LETTERS)
    assert (cut.text, cut.finish_reason) == (text[:12], "length")
    late = await stack.client.generate(CAT, stop=text[:3], min_tokens=5, **LETTERS)
    assert late.text.startswith(text[:3])


async def test_n_answers_share_one_encode_and_each_has_its_own_seed(stack):
    options = {"temperature": 1, "max_tokens": 12, "stop": ["e", "t"]}
    tiles = stack.encoder.describe().load.tiles_encoded
    first = await stack.client.generate(CAT, n=4, seed=7, **options)
    assert stack.encoder.describe().load.tiles_encoded == tiles + 1
    alone = [await stack.client.generate(CAT, seed=7 + at, **options) for at in range(4)]
    assert [(each.text, each.token_ids, each.finish_reason) for each in [first, *first.others]] == [
        (each.text, each.token_ids, each.finish_reason) for each in alone
    ]
    assert len({each.text for each in alone}) == 4
    assert first.usage.completion_tokens == sum(len(each.token_ids) for each in alone)
    assert first.usage.prompt_tokens == alone[0].usage.prompt_tokens


async def test_every_option_means_the_same_over_http(stack, sdk):
    openais = {"temperature": 0.9, "top_p": 0.9, "seed": 2**63 - 1, "n": 3, "stop": "e"}
    openais |= {"presence_penalty": 0.5, "frequency_penalty": 1, "logit_bias": {70: 4}}
    vllms = {"min_p": 0.05, "top_k": 50, "repetition_penalty": 1.3, "stop_token_ids": [9]}
    first = await stack.client.generate(CAT, logprobs=2, max_tokens=16, **openais, **vllms)
    answers = [first, *first.others]
    image = {"type": "image_url", "image_url": {"url": data_url(photo("chelsea"))}}
    content = [image, {"type": "text", "text": "What is this?"}]
    request = {"model": stack.model, "messages": [{"role": "user", "content": content}]}
    request |= {"max_completion_tokens": 16, "logprobs": True, "top_logprobs": 2, **openais}

    whole = await sdk.chat.completions.create(**request, extra_body=vllms)
    usage = {"stream_options": {"include_usage": True}}
    async with sdk.chat.completions.stream(**request, **usage, extra_body=vllms) as stream:
        await stream.until_done()
    for completion in (whole, stream.current_completion_snapshot):
        assert completion.usage.completion_tokens == first.usage.completion_tokens
        for choice, answer in zip(completion.choices, answers, strict=True):
            assert choice.message.role == "assistant"
            assert (choice.message.content, choice.finish_reason) == (
                answer.text,
                answer.finish_reason,
            )
            for entry, token in zip(choice.logprobs.content, answer.tokens, strict=True):
                assert bytes(entry.bytes) == token.logprob.utf8
                assert entry.logprob == pytest.approx(token.logprob.logprob, abs=1e-3)
                assert len(entry.top_logprobs) == 2
