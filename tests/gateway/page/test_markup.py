"""Text from models, files and workers stays text."""

import json

from playwright.async_api import expect

from tests.gateway.page.chat_page import upload
from triptych_gateway.fleet.replica import Replica

MARKUP = "<i id=x>$&</i>"


async def test_markup_stays_text(chat, stack, monkeypatch):
    def status(replica, original=Replica.status):
        worker = original(replica)
        worker.address = worker.problem = worker.info.device = MARKUP
        return worker

    monkeypatch.setattr(Replica, "status", status)
    call = json.dumps({"name": "run", "arguments": {"code": MARKUP}})
    stack.say(f"<think>{MARKUP}</think>{MARKUP}<tool_call>{call}</tool_call>")
    await chat.open()
    await chat.set_options({"Tools": json.dumps([{"function": {"name": "run"}}])})
    await chat.ask(MARKUP)
    await chat.attach(upload(MARKUP, b"no image"))
    await expect(chat.tray).to_contain_text(MARKUP)
    await chat.ask("And this?", ends="failed")

    in_turns = [".question", ".reasoning", ".answer", ".call", ".name", ".failure"]
    for place in [*in_turns, ".address", ".problem", ".load"]:
        await expect(chat.page.locator(place, has_text=MARKUP).first).to_be_visible()
    await expect(chat.page.locator("i")).to_have_count(0)
