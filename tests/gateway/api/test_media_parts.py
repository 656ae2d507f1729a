"""Every way of sending a video or a sound gives the model the same clip."""

import asyncio
import base64
import json
import re

import pytest

from tests.support import clips
from tests.support.processes import run
from tests.support.stack import refused, running_stack
from triptych import Client, message
from triptych import v1 as pb
from triptych_cli.file_kinds import AUDIO_SUFFIXES, VIDEO_SUFFIXES, timed_kind

VIDEO, SOUND = clips.video(16), clips.audio(0.5)
SOUND_BASE64 = base64.b64encode(SOUND).decode()
SOUND_URL = f"data:audio/wav;base64,{SOUND_BASE64}"
VIDEO_URL = f"data:video/mp4;base64,{base64.b64encode(VIDEO).decode()}"
VIDEO_PART = {"type": "video_url", "video_url": {"url": VIDEO_URL}}
INLINE_PART = {"type": "input_audio", "input_audio": {"data": SOUND_BASE64, "format": "wav"}}
QUESTION = "What is this?"
TWO_FRAMES = {"num_frames": 2}
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
async def stack(tiny):
    """A model that both sees and hears."""
    async with running_stack(tiny("gemma4")) as stack:
        yield stack
        await stack.assert_nothing_held()


async def answer_to(stack, **attached):
    return await stack.client.generate(
        QUESTION, mm_processor_kwargs=TWO_FRAMES, logprobs=0, **GREEDY, **attached
    )


def logprobs_of(answer):
    """They tell clips apart even where a random model's tokens do not."""
    return pytest.approx([token.logprob.logprob for token in answer.tokens], abs=1e-4)


def chat_body(part):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]
    return {"messages": messages, "mm_processor_kwargs": TWO_FRAMES, "logprobs": True} | GREEDY


def responses_body(part):
    content = [part, {"type": "input_text", "text": QUESTION}]
    return {
        "input": [{"role": "user", "content": content}],
        "temperature": 0,
        "max_output_tokens": 6,
    }


@pytest.mark.parametrize(
    ("part", "attached"),
    [
        (VIDEO_PART, {"videos": [VIDEO]}),
        ({"type": "video_url", "video_url": VIDEO_URL}, {"videos": [VIDEO_URL]}),
        ({"type": "audio_url", "audio_url": {"url": SOUND_URL}}, {"audios": [SOUND]}),
        (INLINE_PART, {"audios": [SOUND]}),
        ({"type": "input_audio", "input_audio": {"data": SOUND_URL}}, {"audios": [SOUND_URL]}),
    ],
    ids=["video", "bare url", "audio_url", "input_audio", "a url as data"],
)
async def test_a_part_is_answered_counted_and_embedded_as_the_clients_clip(stack, part, attached):
    expected = await answer_to(stack, **attached)
    reply = (await stack.http.post("/v1/chat/completions", json=chat_body(part))).json()
    logprobs = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs == logprobs_of(expected)
    assert logprobs != logprobs_of(await answer_to(stack))

    counted = (await stack.http.post("/tokenize", json=chat_body(part))).json()
    assert counted["count"] == expected.usage.prompt_tokens

    body = {part["type"]: part[part["type"]], "mm_processor_kwargs": TWO_FRAMES}
    file = (await stack.http.post("/embed", json=body)).content
    assert logprobs == logprobs_of(await answer_to(stack, **dict.fromkeys(attached, (file,))))


@pytest.mark.parametrize("part", [INLINE_PART, {"type": "input_audio", "audio_url": SOUND_URL}])
async def test_responses_take_sound_in_both_forms(stack, part):
    expected = await answer_to(stack, audios=[SOUND])
    reply = (await stack.http.post("/v1/responses", json=responses_body(part))).json()
    assert reply["usage"]["input_tokens"] == expected.usage.prompt_tokens
    assert reply["output"][0]["content"][0]["text"] == expected.text


async def test_both_clients_embed_clips(stack):
    def blocking():
        with Client(stack.gateway.server.address) as client:
            return client.embed_video(VIDEO, TWO_FRAMES), client.embed_audio(SOUND)

    original = await answer_to(stack, videos=[VIDEO], audios=[SOUND])
    awaited = (
        await stack.client.embed_video(VIDEO, TWO_FRAMES),
        await stack.client.embed_audio(SOUND),
    )
    for video, sound in (awaited, await asyncio.to_thread(blocking)):
        answer = await answer_to(stack, videos=[video], audios=[sound])
        assert [token.logprob.logprob for token in answer.tokens] == logprobs_of(original)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("chat", VIDEO_PART | {"fps": 4}, "`fps` is not supported"),
        ("chat", VIDEO_PART | {"video_url": {"url": "a", "num_frames": 4}}, "`num_frames`"),
        ("chat", VIDEO_PART | {"video_url": VIDEO_URL[:-400]}, "video 1: it is truncated"),
        ("chat", VIDEO_PART | {"video_url": SOUND_URL}, "video 1: it is a WAV file"),
        ("chat", {"type": "audio_url", "audio_url": VIDEO_URL}, "it has no audio track"),
        ("chat", INLINE_PART | {"input_audio": {"data": "AA", "format": "pcm16"}}, "raw PCM"),
        ("chat", INLINE_PART | {"input_audio": {"data": "?"}}, "not valid base64"),
        ("responses", {"type": "input_audio"}, "either `audio_url` or `input_audio`"),
        ("responses", {"type": "input_audio", "file_id": "file-1"}, "`file_id`"),
        ("responses", INLINE_PART | {"format": {"type": "audio/pcm"}}, "raw PCM"),
        ("responses", {"type": "input_video_reference"}, "is not supported here"),
        ("embed", {}, "exactly one of"),
        ("embed", VIDEO_PART | {"audio_url": SOUND_URL}, "exactly one of"),
        ("embed", {"video_url": {}}, "video_url.url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_refusals_name_their_cause(stack, route, body, cause):
    path, wrapped = {
        "chat": ("/v1/chat/completions", chat_body(body)),
        "responses": ("/v1/responses", responses_body(body)),
        "embed": ("/embed", body),
    }[route]
    response = await stack.http.post(path, json=wrapped)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


async def test_the_embed_call_takes_one_file(stack):
    request = pb.EmbedRequest(video=pb.Video(data=VIDEO), audio=pb.Audio(data=SOUND))
    with refused("INVALID_ARGUMENT", "exactly one of"):
        await stack.stub("gateway").Embed(request)


def test_one_clip_is_not_taken_for_a_list():
    with pytest.raises(TypeError, match="videos must be a list"):
        message("user", QUESTION, videos="clip.mp4")


async def test_ask_chat_and_encode_take_clips(stack, tmp_path):
    async def command(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        gateway = {"TRIPTYCH_GATEWAY": stack.gateway.server.address}
        with (tmp_path / "stdin").open() as file:
            result = await asyncio.to_thread(run, *arguments, cwd=tmp_path, stdin=file, **gateway)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    (tmp_path / "clip.mp4").write_bytes(VIDEO)
    expected = (await answer_to(stack, videos=[VIDEO], audios=[SOUND])).text.split()
    assert expected != (await answer_to(stack, videos=[VIDEO])).text.split()
    assert expected != (await answer_to(stack, audios=[SOUND])).text.split()
    frames, length = '--mm-processor-kwargs={"num_frames": 2}', "--max-tokens=6"

    await command("encode", "clip.mp4", "-o", "clip.safetensors", frames)
    await command("encode", "--audio", "-", "-o", "sound.safetensors", stdin=SOUND)
    asked = ["--video=clip.safetensors", "--audio=-", length, QUESTION]
    assert await command("ask", *asked, stdin=SOUND) == expected
    typed = f"/audio sound.safetensors\n{QUESTION}".encode()
    assert await command("chat", "--video=clip.mp4", frames, length, stdin=typed) == expected


async def test_a_batch_takes_a_folder_of_clips(stack, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, content in {"a.MKV": VIDEO, "b.wav": SOUND, "cut.mp4": VIDEO[:-300]}.items():
        (folder / name).write_bytes(content)
    flags = [f"--prompt={QUESTION}", "--max-tokens=6", '--mm-processor-kwargs={"num_frames": 2}']
    flags += ["--output=out.jsonl", f"--gateway={stack.gateway.server.address}"]
    ended = await asyncio.to_thread(run, "batch", "in", *flags, cwd=tmp_path)
    assert ended.returncode == 3, ended.stderr
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    results = {line["custom_id"]: line for line in lines}
    for name, attached in {"a.MKV": {"videos": [VIDEO]}, "b.wav": {"audios": [SOUND]}}.items():
        expected, reply = await answer_to(stack, **attached), results[name]["response"]["body"]
        assert reply["choices"][0]["message"]["content"] == expected.text
        assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens
    assert "video 1: it is truncated" in json.dumps(results["cut.mp4"])


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("Holiday #2.MOV", "video"),
        ("https://example.com/talk.mp3?signature=a.b", "audio"),
        ("data:video/webm;base64,AAAA", "video"),
        ("clips.mp4/cat.png", None),
    ],
)
def test_a_name_tells_a_clips_kind(source, kind):
    assert timed_kind(source) == kind


@pytest.mark.parametrize(
    ("name", "suffixes"), [("VIDEO_NAME", VIDEO_SUFFIXES), ("AUDIO_NAME", AUDIO_SUFFIXES)]
)
async def test_the_page_knows_the_same_suffixes_as_the_commands(stack, name, suffixes):
    script = (await stack.http.get("/page/chat/attachments.js")).text
    listed = re.search(rf"{name} = .*\((.*)\)", script)[1]
    assert {f".{each}" for each in listed.split("|")} == set(suffixes)
