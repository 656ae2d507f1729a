"""Video and sound on the page."""

import pytest
from playwright.async_api import expect

from tests.gateway.page.chat_page import PHONE, picture, upload
from tests.support import clips
from tests.support.stack import running_stack

VIDEO, SOUND = clips.video(16), clips.audio(0.5)
LARGEST_CLIP = 100_000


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
