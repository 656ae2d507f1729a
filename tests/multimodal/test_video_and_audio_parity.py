"""With a video or a sound, the prompt and the greedy answer equal transformers' own."""

import json

import pytest

from tests.support import clips
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import running_stack
from triptych import message
from triptych import v1 as pb
from triptych.errors import InvalidRequest

TOKENS = 6
FAMILIES = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma4", "gemma4_moe"]
FAMILIES += ["gemma4_unified"]
WIDE = clips.video(frames=25, size=(96, 48), fps=5)
TALL = clips.video(frames=7, size=(40, 90), fps=3, seed=1)
CAT = photo("chelsea", (60, 40))
HUM, WHISTLE = clips.audio(1.3, hertz=200), clips.audio(0.45, hertz=3000)
SMALL = {"shortest_edge": 28 * 28, "longest_edge": 28 * 28 * 4}
# Ours, and what transformers needs besides to mean the same, by the start of a family's name.
OPTIONS = {
    "smolvlm": [({"fps": 2, "num_frames": 3, "size": {"longest_edge": 64}}, {})],
    "qwen2_5": [({"fps": 1}, {}), ({"num_frames": 4, "size": SMALL}, {})],
    "qwen3": [
        ({"num_frames": 5}, {"fps": None}),
        ({"fps": 1, "size": SMALL}, {}),
    ],
    "gemma4": [
        ({"num_frames": 2, "max_soft_tokens": 140}, {}),
        ({"fps": 0.6}, {"fps": None, "num_frames": 3}),
    ],
}


@pytest.fixture(scope="module", params=FAMILIES)
async def clip_stack(request, tiny):
    options = {"prefill": {"max_batch_tokens": 37}, "max_queued_bytes": 2**28}
    async with running_stack(tiny(request.param), **options) as stack:
        stack.family = request.param
        yield stack
        await stack.assert_nothing_held()


async def check(stack, messages, options=None, stock_options=None):
    """Logprobs are compared too, since a tiny model's tokens may not show a misplaced frame."""
    answer = await stack.client.generate(
        messages, temperature=0, max_tokens=TOKENS, logprobs=1, mm_processor_kwargs=options
    )
    reference = reference_for(stack.model)
    stock_options = (options or {}) | (stock_options or {})
    reference.assert_parity(answer, messages, TOKENS, stock_options)
    reference.assert_logprobs(answer, messages, 1, stock_options)
    return answer


async def test_a_video_and_a_second_question_about_it(clip_stack):
    await check(clip_stack, [message("user", "What happens?", videos=[WIDE])])
    encoded = clip_stack.encoder.describe().load.tiles_encoded
    answer = await check(clip_stack, [message("user", "And then?", videos=[WIDE])])
    assert answer.usage.cached_tokens > answer.usage.prompt_tokens / 2
    assert clip_stack.encoder.describe().load.tiles_encoded == encoded


async def test_videos_among_text_and_images(clip_stack):
    parts = [pb.Part(text="Compare"), *message("user", "with", videos=[TALL]).parts]
    parts += message("user", "\nplease", [CAT], videos=[WIDE]).parts
    await check(clip_stack, [pb.Message(role=pb.ROLE_USER, parts=parts)])


async def test_the_processors_options(clip_stack):
    [cases] = [cases for name, cases in OPTIONS.items() if clip_stack.family.startswith(name)]
    for options, stock_options in cases:
        await check(clip_stack, [message("user", "When?", videos=[WIDE])], options, stock_options)


@pytest.mark.parametrize("frames", [1, 3, 20])
async def test_a_short_video_gives_the_frames_that_there_are(clip_stack, frames):
    video = clips.video(frames, size=(32, 32), fps=1)
    file = await clip_stack.client.embed_video(video, {"num_frames": 32})
    described = json.loads(safetensors_metadata(file)["video"])
    assert described["indices"] == list(range(frames))
    assert (await clip_stack.client.generate("So?", videos=[video], max_tokens=1)).token_ids


async def test_a_videos_audio_follows_it_if_asked(clip_stack):
    if clip_stack.family not in ("gemma4", "gemma4_unified"):
        pytest.skip("it does not hear")

    async def outcome(hears=None, **files):
        options = {"use_audio_in_video": hears, "num_frames": 2}
        answer = await clip_stack.client.generate(
            "So?", mm_processor_kwargs=options, temperature=0, max_tokens=2, logprobs=0, **files
        )
        return answer.usage.prompt_tokens, round(answer.tokens[0].logprob.logprob, 3)

    talk = clips.with_audio(TALL, HUM)
    assert await outcome(True, videos=[talk]) == await outcome(videos=[TALL], audios=[HUM])
    assert await outcome(False, videos=[talk]) == await outcome(True, videos=[TALL])
    # More than the model hears at once.
    halves = [clips.audio(16, hertz=hertz) for hertz in (200, 900)]
    long_talk = clips.with_audio(TALL, *halves)
    assert await outcome(True, videos=[long_talk]) == await outcome(videos=[TALL], audios=halves)


def safetensors_metadata(file):
    return json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])["__metadata__"]


async def test_an_embedding_file_stands_for_its_video(clip_stack):
    client, options = clip_stack.client, {"num_frames": 4}
    greedy = {"temperature": 0, "max_tokens": TOKENS}
    file = await client.embed_video(WIDE, mm_processor_kwargs=options)
    expected = await client.generate("So?", videos=[WIDE], mm_processor_kwargs=options, **greedy)
    answer = await client.generate("So?", videos=[file], **greedy)
    assert answer.token_ids == expected.token_ids
    assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
    with pytest.raises(
        InvalidRequest, match="image 1: it holds video embeddings, but was sent as image"
    ):
        await client.generate("So?", images=[file])


async def test_sounds(clip_stack):
    messages = [message("user", "Which is higher?", [CAT], videos=[TALL], audios=[HUM, WHISTLE])]
    if clip_stack.family not in ("gemma4", "gemma4_unified"):
        with pytest.raises(InvalidRequest, match="model takes no audio"):
            await clip_stack.client.generate(messages)
        return
    expected = await check(clip_stack, messages)
    files = [await clip_stack.client.embed_audio(each) for each in (HUM, WHISTLE)]
    messages = [message("user", "Which is higher?", [CAT], videos=[TALL], audios=files)]
    answer = await clip_stack.client.generate(messages, temperature=0, max_tokens=TOKENS)
    assert answer.token_ids == expected.token_ids
