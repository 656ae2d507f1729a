"""The page on a phone, upright, on its side, and with its keyboard open."""

import pytest
from playwright.async_api import expect

from tests.gateway.page.chat_page import PHONE, picture, upload
from tests.support import clips
from tests.support.documents import text_pdf


@pytest.mark.parametrize(("width", "height"), [(390, 420), (844, 390)])
async def test_the_form_scrolls_and_nothing_in_it_shrinks(chat, width, height):
    await chat.page.set_viewport_size({"width": width, "height": height})
    await chat.open()
    await chat.attach(picture(), upload("report.pdf", text_pdf("One"), "application/pdf"))
    before = [await each.bounding_box() for each in (chat.question, chat.page.locator("#tray"))]
    await chat.button("Options").click()
    for each, box in zip((chat.question, chat.page.locator("#tray")), before, strict=True):
        assert (await each.bounding_box())["height"] == box["height"] > 30
    for each in (chat.page.get_by_label("Make the model call"), chat.page.get_by_label("Pages of")):
        await each.scroll_into_view_if_needed()
        await expect(each).to_be_in_viewport(ratio=0.9)


@pytest.mark.parametrize("width", [320, PHONE["width"]])
async def test_the_title_the_buttons_and_a_player_are_usable(chat, width):
    await chat.page.set_viewport_size(PHONE | {"width": width})
    await chat.open()
    await expect(chat.page.locator("#welcome")).to_contain_text("video")
    assert (await chat.page.locator("h1").bounding_box())["height"] < 30
    await chat.attach(upload("walk.mp4", clips.video(16), "video/mp4"))
    remove = await chat.button("Remove walk.mp4").bounding_box()
    assert min(remove["width"], remove["height"]) >= 44
    player = chat.tray.locator("video")
    await expect(player).to_be_in_viewport(ratio=0.9)
    await player.click(position={"x": 24, "y": (await player.bounding_box())["height"] - 48})
    await expect(player).not_to_have_js_property("currentTime", 0)
