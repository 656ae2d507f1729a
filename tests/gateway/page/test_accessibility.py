"""The page with only a keyboard, and on a phone."""

from playwright.async_api import expect

from tests.gateway.page.chat_page import PHONE, picture, texts_of
from tests.support.stack import paused

WIDEST_OVERFLOW = """() => {
    const panes = [...document.querySelectorAll("html, #transcript, #composer")];
    return Math.max(...panes.map((pane) => pane.scrollWidth - pane.clientWidth));
}"""


async def tab_to(chat, target):
    await expect(target).to_be_visible()
    for _ in range(30):
        if await target.evaluate("target => target === document.activeElement"):
            return
        await chat.page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")


async def test_everything_can_be_done_by_keyboard(chat, stack):
    keyboard = chat.page.keyboard

    async def press(name):
        await tab_to(chat, chat.button(name))
        await keyboard.press("Enter")

    await chat.open()
    await expect(chat.question).to_be_focused()
    async with chat.page.expect_file_chooser() as choosing:
        await press("Attach")
    await (await choosing.value).set_files([picture(), picture("coffee")])
    await press("Remove coffee.png")
    await expect(chat.question).to_be_focused()

    with paused(stack.decode.device.thread):
        await keyboard.type("One")
        await keyboard.press("Shift+Enter")
        await keyboard.type("two")
        await keyboard.press("Enter")
        await expect(chat.last.locator(".answer")).to_have_text("H")
        await keyboard.press("Escape")
        await chat.until("stopped")
    await press("Options")
    await tab_to(chat, chat.page.get_by_label("Low detail"))
    await keyboard.press("Space")
    await press("Try again")
    await chat.until("complete")
    await expect(chat.question).to_be_focused()
    await expect(chat.page.locator("#announcement")).to_have_text("Hello.")
    assert texts_of(chat.requests[-1]) == ["One\ntwo"]
    images = [request["messages"][0]["content"][0]["image_url"] for request in chat.requests]
    assert [image["detail"] for image in images] == ["low", "high"]

    await press("New chat")
    await expect(chat.turns).to_have_count(0)
    await expect(chat.question).to_be_focused()


async def test_on_a_phone_the_button_and_the_answer_stay_in_view(chat, stack):
    stack.say("w" * 80 + "\n." * 30)
    await chat.page.set_viewport_size(PHONE)
    await chat.open()
    await chat.attach(*[picture() | {"name": f"{'long' * 50}{number}.png"} for number in range(4)])
    await expect(chat.button("Ask")).to_be_in_viewport(ratio=1)
    assert await chat.page.evaluate(WIDEST_OVERFLOW) == 0

    turn = await chat.ask("q" * 80)
    await expect(turn.locator(".savings")).to_be_in_viewport()
    await expect(turn.locator(".answer")).to_be_in_viewport()
    await expect(chat.button("Ask")).to_be_in_viewport(ratio=1)
    assert await chat.page.evaluate(WIDEST_OVERFLOW) == 0

    workers = chat.page.locator(".worker")
    await expect(workers.first).to_be_hidden()
    await chat.button("Workers: ready").click()
    await expect(workers.first).to_be_in_viewport(ratio=1)
    await expect(chat.button("Ask")).to_be_in_viewport(ratio=1)


async def test_a_reader_who_scrolls_up_is_not_pulled_back_down(chat, stack):
    stack.say("." + "\n." * 40)
    await chat.page.set_viewport_size(PHONE)
    await chat.open()
    first = await chat.ask("First")
    with paused(stack.decode.device.thread):
        second = await chat.send("Second")
        await expect(second.locator(".progress")).to_be_in_viewport()
        await chat.page.locator("#transcript").press("Home")
        await expect(first.locator(".question")).to_be_in_viewport(ratio=1)
    await expect(second.locator(".timings")).to_be_attached()
    await expect(first.locator(".question")).to_be_in_viewport(ratio=1)
