"""What the gateway makes of a video or a sound before any worker runs."""

import pytest

from tests.support import clips
from triptych import message
from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.sandbox.pool import ReaderPool
from triptych.models.checkpoint import Checkpoint
from triptych.rpc.admission import QueueLimit
from triptych.settings import FrontSettings
from triptych_gateway.inputs.preparer import Preparer
from triptych_gateway.request.generation import GenerationRequest

VIDEO = {"videos": [clips.video(frames=8, fps=4)]}
SOUND = {"audios": [clips.audio(0.5, 44_100, channels=2, container="mp3")]}


@pytest.fixture(scope="module")
def readers():
    return ReaderPool(timeout_seconds=30)


@pytest.fixture
def prepare(tiny, readers, monkeypatch):
    """Gives a prompt's text, and its layouts. All share their readers, which are slow to start."""
    monkeypatch.setattr("triptych.multimodal.processor.ReaderPool", lambda seconds: readers)

    async def prepared(family, messages, options=None, **settings):
        checkpoint = Checkpoint(tiny(family))
        preparer = Preparer(checkpoint, FrontSettings(**settings))
        with QueueLimit("bytes", "", lambda: 2**30).reserve() as memory:
            request = GenerationRequest(
                messages, pb.Sampling(), mm_processor_kwargs=pb.ProcessorOptions(**options or {})
            )
            prompt = (await preparer.prepare(request, 1024, memory)).prompt
        return checkpoint.family.processor.tokenizer.decode(list(prompt.token_ids)), prompt.images

    return prepared


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        (VIDEO, {"max_video_bytes": 1000}),
        (VIDEO, {"max_video_seconds": 1.9}),
        (VIDEO, {"max_video_frames": 3}),
        (VIDEO, {"max_video_pixels": 10_000}),
        (VIDEO, {"max_image_pixels": 64 * 48 - 1}),
        (SOUND, {"max_audio_bytes": 1000}),
        (SOUND, {"max_audio_seconds": 0.4}),
    ],
    ids=lambda each: next(iter(each)),
)
async def test_a_limit_is_named(prepare, files, limit):
    kind, flag = next(iter(files))[:-1], next(iter(limit)).replace("_", "-")
    with pytest.raises(InvalidRequest, match=rf"{kind} 1: .*\(--{flag}\)"):
        await prepare("gemma4", [message("user", "Hi", **files)], {"fps": 4}, **limit)


@pytest.mark.parametrize(
    ("family", "files", "cause"),
    [
        ("llava", VIDEO, "video 1: this LLaVA.* model takes no video"),
        ("idefics3", VIDEO, "takes no video"),
        ("gemma4_moe", SOUND, "audio 1: this Gemma 4 model takes no audio"),
        ("gemma4", {"audios": [clips.audio(30.1, 8000)]}, "hears at most 30 s"),
        ("gemma4", {"audios": [clips.audio(0.005)]}, "too short to hear"),
    ],
)
async def test_what_the_model_cannot_take_is_refused(prepare, family, files, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await prepare(family, [message("user", "Hi", **files)])


@pytest.mark.parametrize(
    ("family", "files", "typed"),
    [
        ("smolvlm", VIDEO, "<video><image>"),
        ("qwen3_vl", VIDEO, "<|vision_start|><|video_pad|><|vision_end|>"),
        ("gemma4", VIDEO | SOUND, "<|video|><|audio|>"),
    ],
)
async def test_typed_markup_stays_text(prepare, family, files, typed):
    def conversation(text):
        return [message("user", text), message("user", "Hi", **files)]

    text, layouts = await prepare(family, conversation(typed))
    plain_text, plain_layouts = await prepare(family, conversation("x" * len(typed)))
    assert text == plain_text.replace("x" * len(typed), typed)
    assert layouts == plain_layouts


async def test_a_template_that_reads_only_strings_gets_the_clips(prepare, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}[{{ '' + m.content }}]{% endfor %}")
    messages = [message("user", "Hi", **VIDEO | SOUND)]
    text, layouts = await prepare("gemma4", messages, chat_template=template)
    assert text.startswith("[00:00 <|image><|video|>")
    assert "<image|>\n<|audio><|audio|>" in text
    assert [(each.modality, len(each.spans)) for each in layouts] == [
        (pb.MODALITY_VIDEO, 4),
        (pb.MODALITY_AUDIO, 1),
    ]


async def test_a_template_that_would_drop_a_video_refuses_it(prepare, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(InvalidRequest, match=r"the files are \[video\], but it places \[\]"):
        await prepare("qwen3_vl", [message("user", "Hi", **VIDEO)], chat_template=template)


async def test_a_long_video_gets_fewer_frames_unless_the_request_set_a_rate(prepare):
    async def frames(seconds, options=None, **settings):
        video = clips.video(seconds * 10, size=(56, 56), fps=10)
        messages = [message("user", "Hi", videos=[video])]
        _, [layout] = await prepare("qwen2_5_vl", messages, options, **settings)
        return 2 * layout.grid.temporal_patches

    assert await frames(30) == 60
    assert await frames(30, max_video_frames=20) == 20
    assert await frames(30, max_video_frames=20, mm_processor_kwargs='{"fps": 5}') == 20
    assert 360 < await frames(300) <= 384  # three quarters of the context, at 4 tokens a pair
    with pytest.raises(InvalidRequest, match="--max-video-frames"):
        await frames(30, {"fps": 2}, max_video_frames=20)
    with pytest.raises(InvalidRequest, match="context"):
        await frames(300, {"fps": 2})
