"""Video and sound on the page."""

import base64

import pytest
from playwright.async_api import expect

from tests.gateway.page.chat_page import PHONE, picture, upload
from tests.support import clips
from tests.support.stack import running_stack

VIDEO, SOUND = clips.video(16), clips.audio(0.5)
LARGEST_CLIP = 100_000
WATCH_STRINGS = """() => {
    window.longest = 0;
    const note = (text) => ((longest = Math.max(longest, text.length)), text);
    const { stringify } = JSON;
    JSON.stringify = (...given) => note(stringify(...given));
    const { get } = Object.getOwnPropertyDescriptor(FileReader.prototype, "result");
    const result = { get() { return note(get.call(this)); } };
    Object.defineProperty(FileReader.prototype, "result", result);
}"""


@pytest.fixture(scope="module")
async def sees_and_hears(tiny):
    limits = {"max_video_bytes": LARGEST_CLIP, "max_audio_bytes": LARGEST_CLIP}
    async with running_stack(tiny("gemma4"), **limits) as stack:
        yield stack


@pytest.fixture(autouse=True)
def unscripted(stack):
    """The script would otherwise reach every model in the process."""
    stack.script.token_ids = []


@pytest.mark.parametrize(
    ("file", "attached", "player"),
    [
        (upload("walk.mp4", VIDEO, "video/mp4"), {"videos": [VIDEO]}, "video"),
        (upload("tone.wav", SOUND, "audio/wav"), {"audios": [SOUND]}, "audio"),
    ],
    ids=["video", "audio"],
)
async def test_a_clip_gets_a_player_and_its_own_answer(
    chat, sees_and_hears, file, attached, player
):
    expected = await sees_and_hears.client.generate(
        "What?", temperature=0, max_tokens=8, **attached
    )
    await chat.page.set_viewport_size(PHONE)
    await chat.open(sees_and_hears.gateway.url)
    await chat.set_options({"Most tokens": "8"})
    await chat.attach(file)
    await expect(chat.tray.locator(player)).to_be_in_viewport()
    turn = await chat.send("What?")
    await expect(turn.locator(".savings")).to_contain_text(f"{expected.usage.prompt_tokens} prompt")
    assert await turn.locator(".answer").text_content() == expected.text.strip()
    await expect(turn.locator(player)).to_be_in_viewport()


async def test_a_clip_that_is_damaged_or_too_large_is_named(chat, sees_and_hears):
    await chat.open(sees_and_hears.gateway.url)
    await chat.pick(*(upload(name, bytes(2 * LARGEST_CLIP)) for name in ("long.mov", "long.mp3")))
    await expect(chat.notice).to_contain_text("long.mov is 0.2 MB")
    await expect(chat.notice).to_contain_text("--max-video-bytes")
    await expect(chat.notice).to_contain_text("--max-audio-bytes")
    for name in ("broken.mp4", "broken.wav"):
        await chat.attach(picture(), upload(name, b"not a clip at all"))
        turn = await chat.ask("What?", ends="failed")
        await expect(turn.get_by_role("alert")).to_contain_text(f"{name}: ")
        await expect(turn.locator(".badge")).to_have_count(1)


async def test_a_model_that_cannot_hear_says_so(chat):
    await chat.open()
    await chat.attach(upload("tone.wav", SOUND, "audio/wav"))
    turn = await chat.ask("What?", ends="failed")
    await expect(turn.get_by_role("alert")).to_contain_text("tone.wav: ")


async def test_a_large_video_is_never_one_string_in_the_page(chat, tmp_path):
    """Copies of such a string are what would freeze it."""
    large = tmp_path / "long.mp4"
    large.write_bytes(VIDEO + bytes(8_000_000))
    await chat.open()
    await chat.page.evaluate(WATCH_STRINGS)
    await chat.attach(large)
    await chat.ask("What?", ends="failed")
    sent = chat.requests[-1]["messages"][0]["content"][0]["video_url"]["url"]
    assert base64.b64decode(sent.partition(",")[2]) == large.read_bytes()
    assert 0 < await chat.page.evaluate("longest") < 2_000_000
