"""The gateway's page, in headless Chromium."""

import os

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.pictures import photo, saved
from tests.support.stack import WORKERS, running_stack
from tests.support.tools import tool
from triptych_gateway.outputs.detokenizer import TextStream

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.png"));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.fixture(scope="module")
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=tool("chromium"), args=QUIET, chromium_sandbox=os.geteuid() != 0
        )
        expect.set_options(timeout=60_000)
        yield await browser.new_page()
        await browser.close()


async def test_a_dropped_image_is_answered_with_a_bar_for_each_stage(stack, page):
    expected = await stack.client.generate("What is this?", images=[photo()], temperature=0)
    await page.goto(stack.gateway.url)
    await page.evaluate(DROP, list(saved(photo())))
    await expect(page.locator("#previews img")).to_be_visible()
    await page.click("#ask")
    await expect(page.locator("#stages progress")).to_have_count(4)
    assert await page.text_content("#answer") == expected.text
    assert "encode" in await page.text_content("#stages")


async def test_model_text_stays_text(stack, page, monkeypatch):
    markup = "<img src=x onerror=\"document.title='owned'\"><b>"
    monkeypatch.setattr(TextStream, "push", lambda stream, token_id: markup)
    await page.goto(stack.gateway.url)
    await page.click("#ask")
    await expect(page.locator("#answer")).to_contain_text(markup * 2)
    assert (await page.locator("#answer *").count(), await page.title()) == (0, "Triptych")
    await page.goto("about:blank")


async def test_it_asks_for_the_key_and_shows_errors(stack, page):
    workers = {role: getattr(stack, role) for role in WORKERS}
    async with running_stack(stack.model, running=workers, api_key="secret") as guarded:
        await page.goto(guarded.gateway.url)
        await page.fill("#key", "secret")
        file = {"name": "cat.png", "mimeType": "image/png", "buffer": b"<html>"}
        await page.set_input_files("#files", file)
        await page.click("#ask")
        await expect(page.get_by_role("alert")).to_contain_text("image 1: it is not an image")
