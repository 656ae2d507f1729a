"""Questions, follow-ups, stopping, and what the page says of an answer's progress and time."""

import io
import json
import re
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image
from playwright.async_api import expect

from tests.gateway.page.chat_page import images_in, picture, texts_of
from tests.support.adapters import save_language_adapter
from tests.support.stack import WORKERS, eventually, paused
from triptych_gateway.api.openai import chat_response

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def call(city):
    written = json.dumps({"name": "weather", "arguments": {"city": city}})
    return f"<tool_call>\n{written}\n</tool_call>"


async def test_a_follow_up_sends_the_history_and_a_new_chat_does_not(chat):
    await chat.open()
    await chat.attach(picture())
    first = await chat.ask("What is this?")
    await expect(first.locator(".savings")).to_contain_text("afresh")
    await expect(first.locator(".timings")).not_to_contain_text("skipped")

    second = await chat.ask("Sure?")
    assert texts_of(chat.requests[-1]) == ["What is this?", "Hello.", "Sure?"]
    assert images_in(chat.requests[-1]["messages"][0]) == [picture()["buffer"]]
    await expect(second.locator(".savings")).to_contain_text(re.compile(r"saved reading \d+ of"))
    await expect(second.locator(".timings")).to_contain_text("encode skipped")
    await expect(first.locator(".timings")).not_to_contain_text("skipped")

    await chat.button("New chat").click()
    await expect(chat.turns).to_have_count(0)
    await chat.ask("Again")
    assert texts_of(chat.requests[-1]) == ["Again"]


async def test_old_text_stays_with_its_own_picture(chat, stack):
    await chat.open()
    for name in ("astronaut", "coffee"):
        stack.say(f"The {name}.")
        await chat.attach(picture(name))
        await chat.ask("What is this?")
    await chat.attach(picture("rocket"))
    await expect(chat.turns.locator(".name")).to_have_text(["astronaut.png", "coffee.png"])
    await expect(chat.turns.locator(".answer")).to_have_text(["The astronaut.", "The coffee."])
    await expect(chat.tray).to_contain_text(["rocket.png"])


async def test_waiting_shows_the_stage_and_a_running_clock(chat, stack):
    await chat.open()
    await chat.attach(picture())
    with ExitStack() as held:
        holds = [held.enter_context(ExitStack()) for _ in WORKERS]
        for hold, role in zip(holds, WORKERS, strict=True):
            hold.enter_context(paused(getattr(stack, role).device.thread))
        turn = await chat.send("What is this?")
        clock = turn.get_by_role("timer")
        await expect(clock).not_to_have_text(await clock.text_content())
        for hold, label in zip(holds, ["Encoding", "Prefill", "Decode"], strict=True):
            await expect(turn.locator(".progress")).to_contain_text(label)
            hold.close()
    await chat.until("complete")
    await expect(turn.locator(".progress")).to_have_count(0)


async def test_stop_works_with_an_empty_box_and_marks_the_answer(chat, stack):
    await chat.open()
    with paused(stack.decode.device.thread):
        turn = await chat.send("Hi")
        await expect(turn.locator(".answer")).to_have_text("H")
        await expect(chat.question).to_be_empty()
        await chat.button("Stop").click()
        await expect(turn.locator(".mark")).to_have_text("Incomplete: you stopped the answer.")
        await expect(chat.question).to_be_focused()
    await chat.ask("Go on")
    assert texts_of(chat.requests[-1]) == ["Hi", "H", "Go on"]


async def test_a_new_question_during_an_answer_is_answered(chat, stack):
    await chat.open()
    with paused(stack.decode.device.thread):
        first = await chat.send("First")
        await expect(first.locator(".answer")).to_have_text("H")
        await chat.send("Second")
    await chat.until("complete")
    await expect(chat.turns.locator(".question")).to_have_text(["First", "Second"])
    await expect(chat.turns.locator(".answer")).to_have_text(["H", "Hello."])
    await expect(first.locator(".mark")).to_contain_text("Incomplete")


async def test_a_question_replaced_before_its_first_word_hands_on_its_picture(chat, stack):
    await chat.open()
    await chat.attach(picture())
    with paused(stack.prefill.device.thread):
        first = await chat.send("First")
        second = await chat.send("Second")
    await chat.until("complete")
    await expect(first.locator(".mark")).to_contain_text("will not see this question")
    await expect(second.locator(".name")).to_have_text("astronaut.png")
    [message] = chat.requests[-1]["messages"]
    assert images_in(message) == [picture()["buffer"]]


async def test_a_new_chat_stops_the_running_answer(chat, stack):
    await chat.open()
    with paused(stack.prefill.device.thread):
        turn = await chat.send("Hi")
        await expect(turn.locator(".progress")).to_contain_text("Prefill")
        await chat.button("New chat").click()
        await eventually(lambda: not stack.prefill.describe().load.active_requests)
    await expect(chat.turns).to_have_count(0)
    await expect(chat.button("Stop")).to_be_hidden()


async def test_the_length_limit_and_an_empty_answer_are_marked(chat, stack):
    await chat.open()
    await chat.set_options({"Most tokens": "3"})
    turn = await chat.ask("Hi", ends="cut")
    await expect(turn.locator(".answer")).to_have_text("Hel")
    await expect(turn.locator(".mark")).to_contain_text("Incomplete: the answer reached the length")
    stack.say("")
    turn = await chat.ask("More")
    await expect(turn.locator(".mark")).to_have_text("The model gave an empty answer.")


async def test_bars_are_in_proportion_in_dark_mode(chat, monkeypatch):
    timings = {"prepare_seconds": 1, "encode_seconds": 4, "prefill_seconds": 2, "decode_seconds": 3}
    await chat.page.emulate_media(color_scheme="dark")
    await chat.open()
    await chat.attach(picture())
    for each in (timings, dict.fromkeys(timings, 0.25)):
        monkeypatch.setattr(chat_response, "timings_json", lambda last, each=each: each)
        await chat.ask("What is this?")
    await expect(chat.turns.locator(".bar")).to_have_count(2)
    long, short = await chat.turns.locator(".bar").all()
    await expect(chat.button("Stop")).to_be_hidden()
    widths = [(await bar.bounding_box())["width"] for bar in (long, short)]
    assert widths[1] / widths[0] == pytest.approx(1 / 10, abs=0.01)

    pixels = np.asarray(Image.open(io.BytesIO(await long.screenshot())).convert("RGB"))
    middle_row = pixels[len(pixels) // 2].astype(int)
    for field, seconds in timings.items():
        dot = chat.last.locator(f"li.{field.removesuffix('_seconds')} .dot")
        colour = await dot.evaluate("dot => getComputedStyle(dot).backgroundColor")
        is_painted = np.abs(middle_row - list(map(int, re.findall(r"\d+", colour)))).max(1) < 4
        assert is_painted.mean() == pytest.approx(seconds / 10, abs=0.02)


async def test_reasoning_and_calls_are_shown_and_results_go_back(chat, stack):
    stack.say(f"<think>\nTwo cities.\n</think>\n\n{call('Oslo')}\n{call('Rome')}")
    await chat.open()
    await chat.set_options({"Tools": json.dumps([WEATHER])})
    turn = await chat.ask("Weather?")
    await expect(turn.locator(".reasoning p")).to_have_text("Two cities.")
    await expect(turn.locator(".call pre")).to_contain_text(["Oslo", "Rome"])
    await expect(turn.locator(".answer")).to_be_empty()

    stack.say("Take a coat.")
    fields = turn.get_by_label("Result of weather")
    await fields.first.fill("snow")
    await fields.last.fill("sun")
    await chat.button("Send results").click()
    await expect(chat.last.locator(".answer")).to_have_text("Take a coat.")
    await expect(chat.button("Send results")).to_be_hidden()
    _, calling, *results = chat.requests[-1]["messages"]
    assert calling["reasoning_content"].strip() == "Two cities."
    oslo, rome = (each["id"] for each in calling["tool_calls"])
    assert {each["tool_call_id"]: each["content"] for each in results} == {
        oslo: "snow",
        rome: "sun",
    }


async def test_a_call_is_forced_for_a_question_but_not_after_its_result(chat, stack):
    stack.say(call("Oslo"))
    await chat.open()
    await chat.set_options({"Tools": json.dumps([WEATHER]), "Make the model call": True})
    await chat.ask("Weather?")
    stack.say("Cold.")
    await chat.button("Send results").click()
    await expect(chat.last.locator(".answer")).to_have_text("Cold.")
    assert [request["tool_choice"] for request in chat.requests] == ["required", "auto"]


async def test_a_wrong_option_keeps_the_question_and_says_why(chat):
    await chat.open()
    await chat.question.fill("Hi")
    await chat.button("Options").click()
    for label, value, reason in [
        ("Tools", "[{", "The tools must be a JSON list"),
        ("Tools", "{}", "put them between [ and ]"),
        ("Most tokens", "0", "a whole number from 1"),
    ]:
        await chat.page.get_by_label(label).fill(value)
        await chat.question.press("Enter")
        await expect(chat.notice).to_contain_text(reason)
        await expect(chat.page.get_by_label(label)).to_be_focused()
    await expect(chat.question).to_have_value("Hi")
    assert chat.requests == []


async def test_a_wait_is_shown_apart_from_the_work(chat, stack):
    await chat.open()
    with paused(stack.prefill.device.thread):
        turn = await chat.send("Hi")
        await expect(turn.locator(".progress")).to_contain_text("Prefill")
    await expect(turn.locator(".timings")).to_contain_text("waiting for prefill")


async def test_a_model_can_be_chosen_where_there_are_several(chat, stack, other_gateway, tmp_path):
    await chat.open()
    await chat.button("Options").click()
    await expect(chat.page.locator("#model-choice")).to_be_hidden()
    adapter = save_language_adapter(stack.model, tmp_path)
    async with other_gateway(lora_modules=[f"invoices={adapter.folder}"]) as other:
        await chat.open(other.gateway.url)
        await chat.set_options({"Most tokens": "2"})
        await chat.button("Options").click()
        await chat.page.locator("#model-choice").select_option("invoices")
        await chat.send("Hi")
        await eventually(lambda: chat.requests)
        assert chat.requests[0]["model"] == "invoices"
        await chat.open()
