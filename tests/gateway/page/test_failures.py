"""What the page says when the key, a proxy, the gateway or a worker fails, and how it goes on."""

import re

from playwright.async_api import expect

from tests.gateway.page.chat_page import images_in, picture, texts_of
from tests.support.stack import crash, paused


async def test_it_asks_for_the_key_until_it_has_the_right_one(chat, other_gateway):
    async with other_gateway(api_key="secret") as guarded:
        await chat.open(guarded.gateway.url)
        key = chat.page.get_by_label("API key")
        await expect(key).to_be_focused()
        turn = await chat.ask("Hi", ends="failed")
        await expect(turn.get_by_role("alert")).to_contain_text("needs its API key")
        for wrong in ("guess", "ключ"):
            await key.fill(wrong)
            await key.press("Enter")
            await expect(key).to_have_js_property("selectionStart", 0)  # selected, to be typed over
            await expect(chat.page.locator("#key-hint")).to_have_text(
                "The gateway refused that key."
            )
        await key.fill("secret")
        await key.press("Enter")
        await expect(key).to_be_hidden()
        await expect(chat.page.locator(".worker.healthy")).to_have_count(3)
        await chat.button("Try again").click()
        await chat.until("complete")
        await expect(chat.turns).to_have_count(1)


async def test_it_works_under_a_path_prefix(chat, proxy):
    await chat.open(proxy.url)
    await chat.attach(picture())
    await chat.ask("What is this?")
    await expect(chat.page.locator(".worker.healthy")).to_have_count(3)
    await expect(chat.page.get_by_text("did not load")).to_be_hidden()
    assert proxy.paths_outside_prefix == []


async def test_a_proxys_own_answer_is_explained(chat, proxy):
    await chat.open(proxy.url)
    await chat.attach(picture())
    proxy.status = 502
    alert = (await chat.ask("What is this?", ends="failed")).get_by_role("alert")
    await expect(alert).to_contain_text("with HTTP 502. The gateway may be down")
    for status, said in [
        (413, "too large for a proxy in front of the gateway. It holds astronaut.png (0.0"),
        (200, "with HTTP 200. Sign in to the proxy"),
    ]:
        proxy.status = status
        await chat.button("Try again").click()
        await expect(alert).to_contain_text(said)
    proxy.status = None
    await chat.button("Try again").click()
    await chat.until("complete")
    assert images_in(chat.requests[-1]["messages"][0]) == [picture()["buffer"]]
    await expect(chat.tray).to_have_count(0)


async def test_a_gateway_that_is_down_is_explained_and_shows_no_healthy_worker(chat, proxy):
    workers = chat.page.locator(".worker")
    await chat.open(proxy.url)
    await expect(workers).to_have_count(3)
    proxy.is_down = True
    turn = await chat.ask("Hi", ends="failed")
    await expect(turn.get_by_role("alert")).to_contain_text("cannot be reached. Check")
    await expect(chat.page.locator("#readiness")).to_contain_text("cannot be reached")
    await expect(workers).to_have_count(0)
    proxy.is_down = False
    await expect(workers).to_have_count(3)


async def test_a_stream_that_breaks_is_marked_and_left_out(chat, stack, proxy):
    await chat.open(proxy.url)
    with paused(stack.decode.device.thread):
        turn = await chat.send("First")
        await expect(turn.locator(".answer")).to_have_text("H")
        proxy.break_connections()
        await chat.until("failed")
    await expect(turn.get_by_role("alert")).to_contain_text("The connection broke")
    await expect(turn.locator(".mark")).to_contain_text("Incomplete: the answer broke off.")
    await chat.ask("Second")
    assert texts_of(chat.requests[-1]) == ["Second"]


async def test_a_lost_worker_shows_in_the_answer_the_panel_and_a_503(chat, other_gateway):
    async with other_gateway(own=["decode"], gateway={"recovery_seconds": 0}) as ours:
        await chat.open(ours.gateway.url)
        decode = chat.page.locator(".stage.decode .worker")
        await expect(decode).to_contain_text(f"{ours.decode.server.address}healthyIdle")
        with paused(ours.decode.device.thread):
            turn = await chat.send("First")
            await expect(turn.locator(".answer")).to_have_text("H")
            await expect(decode).to_contain_text("1 request")
            await crash(ours.decode)
            await chat.until("failed")
        await expect(turn.locator(".mark")).to_contain_text("Incomplete: the answer broke off.")
        await expect(decode.locator(".health")).to_have_text("unhealthy")
        await expect(decode).not_to_contain_text("Idle")
        await expect(chat.page.locator("#readiness")).to_contain_text("Not ready")
        await expect(chat.page.locator(".worker.healthy")).to_have_count(2)

        async with chat.page.expect_response("**/chat/completions") as asked:
            turn = await chat.ask("Second", ends="failed")
        assert (await asked.value).status == 503
        await expect(turn.get_by_role("alert")).to_contain_text("decode")
        await expect(turn.get_by_role("alert")).to_contain_text("Check the workers")


async def test_a_full_context_says_to_start_a_new_chat(chat):
    await chat.open()
    turn = await chat.ask("word " * 1000, ends="failed")
    await expect(turn.get_by_role("alert")).to_contain_text("start a new chat")
    await expect(turn).to_contain_text(re.compile("Request [0-9a-f]{24}"))
    await chat.ask("Hi")
