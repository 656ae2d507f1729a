"""Picking, dropping, pasting and removing files."""

import io
import re

import pillow_heif
from playwright.async_api import expect

from tests.gateway.page.chat_page import images_in, picture, texts_of, upload
from tests.support.documents import text_pdf
from tests.support.pictures import photo, saved
from tests.support.stack import eventually, paused, running_stack

PASTE = """bytes => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png"));
    document.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
}"""
COPY_BOTH = """bytes => navigator.clipboard.write([new ClipboardItem({
    "text/plain": new Blob(["What is this?"], {type: "text/plain"}),
    "image/png": new Blob([new Uint8Array(bytes)], {type: "image/png"}),
})])"""


def on_disk(folder, name):
    path = folder / f"{name}.png"
    photo(name).save(path)
    return path


async def test_a_file_that_is_picked_again_is_the_one_that_is_answered(chat, stack, tmp_path):
    stack.script.token_ids = []  # the model answers for itself
    first, second = on_disk(tmp_path, "astronaut"), on_disk(tmp_path, "coffee")
    about_first, about_second = [
        await stack.client.generate("What is this?", images=[path], temperature=0, max_tokens=12)
        for path in (first, second)
    ]
    assert about_first.text != about_second.text

    await chat.open()
    await chat.set_options({"Most tokens": "12", "Low detail": False})
    await chat.attach(first)
    await chat.drop(second)
    await expect(chat.tray).to_have_count(2)
    await chat.attach(first)
    await chat.button("Remove astronaut.png").first.click()
    await chat.button("Remove coffee.png").click()
    first.write_bytes(second.read_bytes())  # the answer must still be about what is on screen
    turn = await chat.send("What is this?")
    await expect(turn.locator(".timings")).to_be_visible()
    assert await turn.locator(".answer").text_content() == about_first.text.strip()


async def test_a_file_that_is_no_image_spoils_no_later_question(chat):
    await chat.open()
    await chat.attach(picture())
    await chat.ask("First")
    await chat.attach(picture("coffee"), upload("notes.txt", b"Dear diary", "text/plain"))
    failed = await chat.ask("Second", ends="failed")
    await expect(failed.get_by_role("alert")).to_contain_text(
        "notes.txt: it is damaged, or is no picture, PDF, video or audio. Change"
    )
    await expect(chat.button("Try again")).to_be_hidden()
    await expect(chat.tray).to_contain_text(["coffee.png"])
    await expect(failed.locator(".mark")).to_contain_text("will not see this question")
    await chat.attach(picture("rocket"))
    await expect(failed.locator(".name")).to_have_text(["coffee.png", "notes.txt"])
    await chat.ask("Third")
    assert texts_of(chat.requests[-1]) == ["First", "Hello.", "Third"]


async def test_a_failed_question_can_be_edited_and_its_file_removed(chat):
    await chat.open()
    await chat.attach(upload("notes.txt", b"Dear diary", "text/plain"), picture())
    await chat.ask("What is this?", ends="failed")
    await chat.button("Edit").click()
    await expect(chat.turns).to_have_count(0)
    await chat.button("Remove notes.txt").click()
    await chat.button("Ask").click()
    await chat.until("complete")
    assert texts_of(chat.requests[-1]) == ["What is this?"]
    assert images_in(chat.requests[-1]["messages"][0]) == [picture()["buffer"]]


async def test_a_folder_and_an_empty_file_get_a_message_and_attaching_goes_on(chat, tmp_path):
    folder, empty = tmp_path / "holiday", tmp_path / "empty.png"
    folder.mkdir()
    empty.touch()
    await chat.open()
    await chat.drop(folder, empty, on_disk(tmp_path, "coffee"))
    await expect(chat.notice).to_contain_text("holiday is a folder")
    await expect(chat.notice).to_contain_text("empty.png is empty")
    await expect(chat.tray).to_have_count(1)
    await chat.page.evaluate(PASTE, list(picture()["buffer"]))
    await expect(chat.tray).to_contain_text(["coffee.png", "pasted.png"])
    await expect(chat.notice).to_be_hidden()
    await chat.ask("What are these?")
    assert len(images_in(chat.requests[-1]["messages"][0])) == 2


async def test_a_question_waits_for_a_file_that_is_still_being_read(chat):
    await chat.open()
    held = []
    async with await chat.page.route("**/limits", lambda route: held.append(route)):
        await chat.pick(picture())
        await chat.question.fill("What is this?")
        await chat.question.press("Enter")
        await eventually(lambda: held)
        await held[0].continue_()
        await chat.until("complete")
    assert images_in(chat.requests[-1]["messages"][0]) == [picture()["buffer"]]


async def test_a_file_that_the_browser_cannot_draw_gets_a_tile_with_its_name(chat):
    heic = io.BytesIO()
    pillow_heif.from_pillow(photo()).save(heic)
    await chat.open()
    await chat.attach(
        upload("scan.tiff", saved(photo(), "TIFF"), "image/tiff"),
        upload("phone.heic", heic.getvalue(), "image/heic"),
        picture(),
    )
    turn = await chat.ask("What are these?")
    await expect(turn.locator(".name")).to_have_text(["scan.tiff", "phone.heic", "astronaut.png"])
    await expect(turn.locator(".badge")).to_have_text(["tiff", "heic"])
    await expect(turn.locator("img")).to_have_js_property("naturalWidth", photo().width)


async def test_a_documents_chosen_pages_are_read_and_errors_name_the_right_file(chat, stack):
    def tiles_encoded():
        return stack.encoder.describe().load.tiles_encoded

    await chat.open()
    await chat.attach(upload("report.pdf", text_pdf("One", "Two", "Three"), "application/pdf"))
    pages = chat.page.get_by_label("Pages of report.pdf")
    await expect(chat.tray).to_contain_text("Which of 3 pages?")
    await chat.question.fill("What is this?")
    for wrong, advice in [("7", "only 3 pages"), ("3-1", "as in 1-3"), ("two", "like 2-3")]:
        await pages.fill(wrong)
        await chat.question.press("Enter")
        await expect(chat.notice).to_contain_text(re.compile(f"report.pdf: .*{advice}"))
        await expect(pages).to_be_focused()

    before = tiles_encoded()
    await pages.fill("2-3")
    await pages.press("Enter")
    await chat.until("complete")
    await expect(chat.last.locator(".tile")).to_contain_text("Pages 2-3")
    assert tiles_encoded() == before + 2

    # Only the encoder finds this damage, and it sees pages where the user sees files.
    cut_short = upload("cut.png", picture()["buffer"][:2000], "image/png")
    await chat.attach(cut_short, picture("coffee"))
    alert = (await chat.ask("And these?", ends="failed")).get_by_role("alert")
    await expect(alert).to_contain_text("cut.png: ")


async def test_files_that_are_too_large_are_named_with_their_sizes(chat, other_gateway):
    def padded(name, size):
        return upload(name, picture()["buffer"].ljust(size, b"\0"), "image/png")

    async with other_gateway(max_image_bytes=200_000, max_request_bytes=400_000) as small:
        await chat.open(small.gateway.url)
        await chat.pick(padded("huge.png", 250_000))
        await expect(chat.notice).to_contain_text(
            "huge.png is 0.25 MB, and the gateway takes at most 0.2 MB"
        )
        await expect(chat.tray).to_have_count(0)

        await chat.attach(padded("one.png", 190_000), padded("two.png", 180_000))
        alert = (await chat.ask("Together?", ends="failed")).get_by_role("alert")
        await expect(alert).to_contain_text("limit of 0.4 MB")
        await expect(alert).to_contain_text("one.png (0.19 MB) and two.png (0.18 MB)")
        for name in ("one", "two"):
            await chat.button(f"Remove {name}.png").click()

        # As when the file is attached before the key is given.
        async with await chat.page.route("**/limits", lambda route: route.abort()):
            await chat.attach(padded("huge.png", 250_000))
        alert = (await chat.ask("Alone?", ends="failed")).get_by_role("alert")
        await expect(alert).to_contain_text("huge.png (0.25 MB): it is over the limit of 0.2 MB")


async def test_a_document_is_read_in_full_where_low_detail_is_the_default(chat, tiny, stack):
    pdf = text_pdf("One")
    stack.script.token_ids = []
    async with running_stack(tiny("smolvlm"), image_detail="low") as low:
        in_full, as_one_tile = [
            await low.client.generate("What?", files=[pdf], detail=detail, max_tokens=1)
            for detail in ("high", "auto")
        ]
        assert in_full.usage.prompt_tokens > as_one_tile.usage.prompt_tokens
        await chat.open(low.gateway.url)
        await chat.set_options({"Most tokens": "1"})
        await chat.attach(upload("report.pdf", pdf, "application/pdf"))
        turn = await chat.send("What?")
        await expect(turn.locator(".savings")).to_contain_text(
            f"{in_full.usage.prompt_tokens} prompt"
        )


async def test_a_file_comes_back_when_its_question_is_stopped_before_the_first_word(chat, stack):
    await chat.open()
    await chat.attach(picture())
    with paused(stack.prefill.device.thread):
        await chat.send("First")
        await expect(chat.tray).to_have_count(0)
        await chat.button("Stop").click()
    await expect(chat.tray).to_contain_text(["astronaut.png"])
    await chat.ask("Second")
    [message] = chat.requests[-1]["messages"]
    assert images_in(message) == [picture()["buffer"]]


async def test_a_new_chat_takes_away_an_error_and_brings_no_file_back(chat, stack):
    await chat.open()
    await chat.attach(picture())
    with paused(stack.prefill.device.thread):
        await chat.send("First")
        await chat.pick(upload("empty.png", b""))
        await expect(chat.notice).to_contain_text("empty.png is empty")
        await chat.button("New chat").click()
    await expect(chat.notice).to_be_hidden()
    await expect(chat.tray).to_have_count(0)


async def test_text_that_is_pasted_with_an_image_goes_where_it_was_meant(chat):
    await chat.open()
    await chat.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await chat.page.evaluate(COPY_BOTH, list(picture()["buffer"]))
    await chat.button("Options").click()
    tools = chat.page.get_by_label("Tools")
    await tools.press("Control+V")
    await expect(tools).to_have_value("What is this?")
    await expect(chat.tray).to_have_count(0)
    await chat.question.press("Control+V")
    await expect(chat.question).to_have_value("What is this?")
    await expect(chat.tray.locator("img")).to_have_count(1)
