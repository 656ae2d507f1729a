"""Drives the gateway's page as its user would."""

import base64

from playwright.async_api import expect

from tests.support.pictures import photo, saved

PHONE = {"width": 390, "height": 664}


def upload(name, content, media_type="application/octet-stream"):
    return {"name": name, "mimeType": media_type, "buffer": content}


def picture(name="astronaut"):
    return upload(f"{name}.png", saved(photo(name)), "image/png")


def images_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def texts_of(request):
    """The text of each message."""
    contents = [message["content"] for message in request["messages"]]
    return [each if isinstance(each, str) else each[-1]["text"] for each in contents]


class ChatPage:
    """While it is entered, it records the page's errors. The fixture fills in its chat requests."""

    def __init__(self, page, url):
        self.page = page
        self.requests = []
        self.errors = []
        self.question = page.get_by_role("textbox", name="Question")
        self.notice = page.locator("#notice")
        self.tray = page.locator("#tray .tile")
        self.turns = page.locator(".turn")
        self.last = self.turns.last
        self._url = url
        self._listeners = {
            "console": self._note_message,
            "pageerror": lambda error: self.errors.append(error),
        }

    def __enter__(self):
        for event, listener in self._listeners.items():
            self.page.on(event, listener)
        return self

    def __exit__(self, *error):
        for event, listener in self._listeners.items():
            self.page.remove_listener(event, listener)

    async def open(self, url=None):
        await self.page.goto(url or self._url)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def pick(self, *files):
        await self.page.set_input_files("#files", files)

    async def attach(self, *files):
        before = await self.tray.count()
        await self.pick(*files)
        await expect(self.tray).to_have_count(before + len(files))

    async def drop(self, *paths):
        """Through the browser's own input, since a scripted event cannot carry a folder."""
        session = await self.page.context.new_cdp_session(self.page)
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            event = {"type": kind, "x": 200, "y": 200, "data": data}
            await session.send("Input.dispatchDragEvent", event)
        await session.detach()

    async def set_options(self, fields):
        await self.button("Options").click()
        for label, value in fields.items():
            field = self.page.get_by_label(label)
            await (field.set_checked(value) if isinstance(value, bool) else field.fill(value))
        await self.button("Options").click()

    async def send(self, question):
        """Returns the new turn, without waiting for its answer."""
        turn = self.turns.nth(await self.turns.count())
        await self.question.fill(question)
        await self.question.press("Enter")
        await expect(turn).to_be_visible()
        return turn

    async def ask(self, question, ends="complete"):
        turn = await self.send(question)
        await self.until(ends)
        return turn

    async def until(self, state):
        await expect(self.last).to_have_attribute("data-state", state)

    def _note_message(self, message):
        # The browser logs each failed call, and many tests make one fail.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.errors.append(message.text)
