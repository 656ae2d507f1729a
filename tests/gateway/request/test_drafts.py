"""The real drafter, on a model that says what it is told to: predictions, text layers and loops."""

import random

import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor

from tests.support.builders.scripted import scripted_stack
from tests.support.documents import file_part, pdf_of, stream, text_pdf
from tests.support.runners import transcript
from triptych import v1 as pb
from triptych.media.pdf.file import PdfFile
from triptych_gateway.outputs.loops import LoopDetector

FIRST = "The quick brown fox jumps over a lazy dog, and vexes my wizard."
SECOND = "Pack each box with five dozen liquor jugs before Friday."
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
async def scripted(tiny, tmp_path_factory):
    async with scripted_stack(tiny, tmp_path_factory.mktemp("drafts"), "none") as stack:
        yield stack


async def chat(stack, **fields):
    return await stack.http.post("/v1/chat/completions", json={"messages": HI} | fields)


async def steps_for(stack, said, **fields):
    """How many steps the answer took, and its usage."""
    stack.say(said)
    before = stack.decode.describe().load.batches
    body = (await chat(stack, temperature=0, **fields)).json()
    assert body["choices"][0]["message"]["content"] == said
    return stack.decode.describe().load.batches - before, body["usage"]


@pytest.mark.parametrize("stop", [None, "never"])
async def test_a_prediction_saves_steps_and_is_counted(scripted, stop):
    plain, usage = await steps_for(scripted, FIRST)
    assert "completion_tokens_details" not in usage
    prediction = {"type": "content", "content": FIRST.replace("lazy", "sleepy")}
    steps, usage = await steps_for(scripted, FIRST, prediction=prediction, stop=stop)
    details = usage["completion_tokens_details"]
    assert steps < plain / 3
    assert len(FIRST) * 0.6 < details["accepted_prediction_tokens"] < len(FIRST)
    assert details["rejected_prediction_tokens"] > 0


async def test_a_draft_finds_its_place_after_markup_and_in_another_order(scripted):
    said = f"<p>{SECOND}</p><p>{FIRST}</p>"
    parts = [{"type": "text", "text": each} for each in (FIRST, "\n", SECOND)]
    steps, _ = await steps_for(scripted, said, prediction={"type": "content", "content": parts})
    assert steps < len(said) / 3


async def test_a_text_layer_is_drafted_from_and_a_wrong_one_changes_nothing(scripted):
    def page(text):
        pdf = text_pdf(text, size=(500, 40))
        return [{"role": "user", "content": [file_part(pdf, detail="low")]}]

    right, _ = await steps_for(scripted, FIRST, messages=page(FIRST))
    wrong, _ = await steps_for(scripted, FIRST, messages=page(SECOND))
    assert right < wrong / 4


async def test_an_answer_is_drafted_from_its_prompt(scripted):
    asking = [{"role": "user", "content": f"Repeat: {FIRST} {SECOND}"}]
    steps, _ = await steps_for(scripted, f"{FIRST} {SECOND}", messages=asking)
    assert steps < len(FIRST + SECOND) / 3


def test_a_text_layer_is_read_as_running_text():
    lines = ["An of\\256cial para-", "graph that goes on", "to its end.", "A Heading"]
    content = " T* ".join(f"({each}) Tj" for each in lines).encode()
    font = b"<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Times-Roman >> >> >>"
    pdf = pdf_of(
        [
            b"<< /Type /Catalog /Pages 2 0 R >>",
            b"<< /Type /Pages /Count 1 /Kids [3 0 R] >>",
            b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 300 99] /Contents 4 0 R /Resources %s >>"
            % font,
            stream(b"BT /F 12 Tf 14 TL 4 80 Td %s ET" % content),
        ]
    )
    expected = "An official paragraph that goes on to its end.\nA Heading"
    assert PdfFile(pdf).skim([1], 1000, 60) == {1: expected}


@pytest.mark.parametrize("logprobs", [False, True])  # by the feed, and by the answer's own call
async def test_a_loop_ends_its_answer(scripted, logprobs):
    scripted.say("Well: " + "ab猫" * 40)
    detection = {"max_pattern_size": 8, "min_pattern_size": 2, "min_count": 3}
    reply = await chat(scripted, temperature=0, repetition_detection=detection, logprobs=logprobs)
    [choice] = reply.json()["choices"]
    assert choice["message"]["content"] == "Well: " + "ab猫" * 3
    assert choice["finish_reason"] == "repetition"
    late = await scripted.client.generate("Hi", min_tokens=31, repetition_detection=detection)
    assert (len(late.token_ids), late.finish_reason) == (31, "repetition")


def test_a_loop_is_what_its_definition_says():
    rng = random.Random(0)
    for _ in range(300):
        least, count, ids = rng.randrange(4), rng.randint(2, 4), rng.choices(range(2), k=40)
        most = rng.randint(max(least, 1), 6)
        wanted = pb.RepetitionDetection(max_pattern_size=most, min_pattern_size=least)
        wanted.min_count = count
        detector, sizes = LoopDetector(wanted, len(ids)), range(least or 1, most + 1)
        for end in range(1, len(ids) + 1):
            expected = any(ids[:end][-n * count :] == ids[:end][-n:] * count for n in sizes)
            assert detector.push(ids[end - 1]) == expected


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_the_banned_tokens_are_those_that_transformers_bans_in_the_answer_alone(size):
    ours, theirs = transcript(9, 99, no_repeat_ngram_size=size), NoRepeatNGramLogitsProcessor(size)
    assert ours.repeating_tokens() == set()
    for token_id in random.Random(size).choices(range(3), k=60):
        ours.append(token_id)
        scores = theirs(torch.tensor([ours.token_ids[9:]]), torch.zeros(1, 3))
        assert ours.repeating_tokens() == set(scores[0].isinf().nonzero().flatten().tolist())


@pytest.mark.parametrize("wrap", [lambda given: given, lambda given: {"vllm_xargs": given}])
async def test_no_ngram_is_repeated(scripted, wrap):
    scripted.say("abcabcabc")
    reply = await chat(scripted, temperature=0, max_tokens=9, **wrap({"no_repeat_ngram_size": 3}))
    text = reply.json()["choices"][0]["message"]["content"]
    assert (text[:5], text.count("abc")) == ("abcab", 1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"repetition_detection": {"max_pattern_size": 4}}, "min_count must be at least 2"),
        ({"repetition_detection": {"min_pattern_size": 4}}, "min_pattern_size must be"),
        ({"repetition_detection": {"max_size": 4}}, "repetition_detection.max_size"),
        ({"no_repeat_ngram_size": -1}, "no_repeat_ngram_size must be at least 0"),
        ({"vllm_xargs": {"window_size": 90}}, "vllm_xargs.window_size"),
        ({"prediction": {"type": "diff", "content": ""}}, "prediction.type"),
    ],
)
async def test_bad_options_are_refused_by_name(scripted, fields, cause):
    reply = await chat(scripted, **fields)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)
