"""Videos get what images have: the caches, several encoders, overlap with prefill, and failover."""

import asyncio
import threading
from base64 import b64encode
from contextlib import contextmanager
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load, save

from tests.support import clips
from tests.support.by_hand import ByHand
from tests.support.pictures import saved
from tests.support.reference import reference_for
from tests.support.stack import crash, eventually, fleet, paused, refused, running_stack
from triptych import message
from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.video.frame_list import FrameList
from triptych.multimodal.video import VideoProcessor
from triptych.runner.vision.tower import VisionTower

CLIP = clips.video(frames=24, size=(112, 84), fps=2)  # twelve groups, of twelve tokens each
GREEDY = {"temperature": 0, "max_tokens": 6}


def encoded(*encoders):
    return [encoder.describe().load.tiles_encoded for encoder in encoders]


def after_text(text, video=CLIP):
    """New text first, so that the prefix cache cannot help."""
    return [message("system", text), message("user", "What happens?", videos=[video])]


async def check(stack, messages, **options):
    answer = await stack.client.generate(messages, mm_processor_kwargs=options, **GREEDY)
    reference_for(stack.model).assert_parity(answer, messages, 6, options)
    return answer


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of the frames in each call to a reader."""
    calls, decode = [], VideoProcessor._decode

    def noting(processor, groups):
        calls.append([number for group in groups for number in group])
        return decode(processor, groups)

    monkeypatch.setattr(VideoProcessor, "_decode", noting)
    return calls


@contextmanager
def tower_stopped_after_a_batch(monkeypatch):
    resume, encode = threading.Event(), VisionTower.encode

    def stopping(tower, *arguments):
        if batches:
            resume.wait()
        batches.append(encode(tower, *arguments))

    batches = []
    monkeypatch.setattr(VisionTower, "encode", stopping)
    try:
        yield
    finally:
        resume.set()


async def test_frames_are_decoded_a_few_at_a_time_and_once_for_each_salt(stack, decoded):
    [start] = encoded(stack.encoder)
    for text in "ab":
        await check(stack, after_text(text))
    assert decoded == [list(range(16)), list(range(16, 24))]
    assert encoded(stack.encoder) == [start + 12]
    await stack.client.generate(after_text("a"), cache_salt="another tenant", **GREEDY)
    assert encoded(stack.encoder) == [start + 24]


async def test_the_same_frames_at_another_rate_are_another_prompt(stack):
    await check(stack, after_text("a", clips.video(frames=6, fps=2)))
    await check(stack, after_text("a", clips.video(frames=6, fps=1)))


async def test_prefill_reads_the_first_frames_while_the_rest_are_encoded(stack, monkeypatch):
    def computed():
        return stack.prefill.describe().load.tokens_computed

    async with ByHand(stack, after_text("a")) as walk:
        first_frame_at = walk.prepared.prompt.images[0].spans[0].start
    start = computed()
    with tower_stopped_after_a_batch(monkeypatch):
        asking = asyncio.create_task(check(stack, after_text("a")))
        await eventually(lambda: computed() > start + first_frame_at)
        assert not asking.done()
    await asking


async def test_groups_are_spread_over_encoders_and_outlive_one_in_the_store(
    stack, tmp_path, decoded
):
    async with fleet(stack.model, [2, 1, 1], embedding_store=tmp_path) as ours:
        for text in "ab":
            await check(ours, after_text(text))
        assert encoded(*ours.encoder) == [6, 6]
        await eventually(lambda: len(list(tmp_path.glob("*.safetensors"))) == 12)

        lost, survivor = ours.encoder
        other = after_text("c", clips.video(frames=8, seed=1))
        with paused(lost.device.thread):
            asking = asyncio.create_task(check(ours, other))
            await eventually(lambda: lost.describe().load.leases)
            await crash(lost)
        await asking

        decoded.clear()
        await check(ours, after_text("d"))
        assert (decoded, survivor.describe().load.store_hits >= 6) == ([], True)


async def test_a_phones_clip_is_upright(stack):
    turned = [message("user", "", videos=[clips.video(frames=4, size=(112, 56), rotation=90)])]
    async with ByHand(stack, turned) as walk:
        grid = walk.prepared.prompt.images[0].grid
    assert (grid.temporal_patches, grid.height_patches, grid.width_patches) == (2, 8, 4)
    assert (await stack.client.generate(turned, **GREEDY)).token_ids


@pytest.mark.parametrize(("fps", "scenes"), [(None, 5), (1, 5), (0.25, 3)])
async def test_a_recording_that_pauses_is_sampled_by_time(stack, decoded, fps, scenes):
    recording = clips.video(size=(56, 56), milliseconds=[0, 2000, 4000, 6000, 8000, 60_000])
    options = {"fps": fps} if fps else None
    answer = await stack.client.generate(
        after_text("a", recording), mm_processor_kwargs=options, **GREEDY
    )
    assert len({number for call in decoded for number in call} - {5}) == scenes
    assert answer.usage.prompt_tokens >= 4 * int(60 * (fps or 2) / 2)  # for each pair of frames


async def test_vllms_list_of_frames_gives_each_of_them(stack, decoded):
    frames = [saved(Image.fromarray(clips.picture(index * 9)), "JPEG") for index in range(5)]
    url = "data:video/jpeg;base64," + ",".join(b64encode(each).decode() for each in frames)
    assert (await stack.client.generate("Hi", videos=[url], **GREEDY)).token_ids
    assert decoded == [[0, 1, 2, 3, 4]]
    np.testing.assert_array_equal(
        FrameList(url.encode()).frames([3])[0], Image.open(BytesIO(frames[3]))
    )
    with pytest.raises(InvalidRequest, match="video 1: frame 6: it is not an image"):
        await stack.client.generate("Hi", videos=[url + ",AAAA"], **GREEDY)


async def test_a_caller_can_walk_a_video_through_the_stages(stack):
    expected = await check(stack, after_text("a"))
    async with ByHand(stack, after_text("a"), max_tokens=6) as walk:
        request = await walk.prefill_request()
        assert await walk.prefill_and_decode(request) == expected.token_ids
        [layout] = request.prompt.images
        layout.grid.seconds_per_temporal_patch *= 2
        with refused("INVALID_ARGUMENT", "encoded at another grid"):
            await stack.stub("prefill").Prefill(request)
        layout.grid.seconds_per_temporal_patch = float("nan")
        with refused("INVALID_ARGUMENT", "does not fit its spans"):
            await stack.stub("prefill").Prefill(request)
        layout.modality = pb.MODALITY_UNSPECIFIED
        with refused("INVALID_ARGUMENT", "must cover the prompt's image placeholders"):
            await stack.stub("prefill").Prefill(request)


async def test_a_damaged_video_fails_alone(stack):
    middle = len(CLIP) // 2
    damaged = CLIP[:middle] + bytes(300) + CLIP[middle + 300 :]
    asking = asyncio.create_task(check(stack, after_text("a")))
    for video, cause in [(damaged, "damaged"), (CLIP[:middle], "truncated")]:
        with pytest.raises(InvalidRequest, match=f"video 2: it is {cause}"):
            await stack.client.generate("Hi", videos=[CLIP, video], **GREEDY)
    await asking


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_audio_in_video": True}, "has no option use_audio_in_video"),
        ({"num_frames": 0}, "num_frames must be above 0"),
        ({"fps": "Infinity"}, "fps must be above 0, and finite"),
        ({"fps": 1, "num_frames": 4}, "takes fps or num_frames, but not both"),
    ],
)
async def test_options_that_no_frames_follow_from_are_refused(stack, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await stack.client.generate("Hi", videos=[CLIP], mm_processor_kwargs=options)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"[0,": "[0,0,0,"}, "no Qwen2.5-VL video has 24 rows and such frames"),
        ({'"fps":8.0': '"fps":0'}, "does not describe a video"),
        ({"[0,": "[99,"}, "does not describe a video"),
    ],
)
async def test_an_embedding_file_that_misdescribes_its_video_is_refused(stack, changes, cause):
    [(old, new)] = changes.items()
    video = '{"frames":24,"fps":8.0,"seconds":3.0,"indices":[0,6,12,18],"resized":[112,84]}'
    tensors = load(await stack.client.embed_video(CLIP, {"num_frames": 4}))
    assert tensors["embeddings"].shape == (24, 64)
    metadata = {"triptych_format": "2", "modality": "video", "video": video.replace(old, new)}
    with pytest.raises(InvalidRequest, match=cause):
        await stack.client.generate("Hi", videos=[save(tensors, metadata)])


async def test_one_worker_may_run_every_stage(stack):
    async with running_stack(stack.model, topology="epd", mm_processor_kwargs='{"fps": 1}') as ours:
        by_default = await ours.client.generate(after_text("a"), **GREEDY)
        reference_for(stack.model).assert_parity(by_default, after_text("a"), 6, {"fps": 1})
        await check(ours, after_text("a"), num_frames=2)
