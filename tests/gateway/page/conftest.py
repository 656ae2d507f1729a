"""One browser and one scripted stack, which all of the page's tests share."""

import json
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

from tests.gateway.page.browser import chromium
from tests.gateway.page.chat_page import ChatPage
from tests.gateway.page.proxy import running_proxy
from tests.support.builders.scripted import scripted_stack
from tests.support.stack import WORKERS, running_stack
from triptych_gateway.api.openai import routes
from triptych_gateway.api.openai.chat_request import read_chat_request

PATIENCE_MS = 30_000


@pytest.fixture(scope="package")
async def browser_page():
    async with chromium() as browser:
        expect.set_options(timeout=PATIENCE_MS)
        yield await browser.new_page()


@pytest.fixture(scope="package")
async def scripted(tiny, tmp_path_factory):
    async with scripted_stack(tiny, tmp_path_factory.mktemp("page"), "json") as stack:
        yield stack


@pytest.fixture
async def stack(scripted):
    await scripted.clear_caches()
    scripted.say("Hello.")
    yield scripted
    await scripted.assert_nothing_held()


@pytest.fixture
async def chat(browser_page, stack, monkeypatch):
    """The page, not yet opened. No test may leave an uncaught error or a breach of its policy."""
    await browser_page.set_viewport_size({"width": 1100, "height": 800})
    await browser_page.emulate_media(color_scheme="light")
    with ChatPage(browser_page, stack.gateway.url) as chat:

        def recording(body, limits):
            """At the gateway, since the browser does not report a body that is a blob."""
            chat.requests.append(json.loads(body))
            return read_chat_request(body, limits)

        monkeypatch.setattr(routes, "read_chat_request", recording)
        yield chat
        # This ends the page's calls. Leaving the site would cost the browser a new process.
        await browser_page.goto(f"{stack.gateway.url}/health")
    assert chat.errors == []


@pytest.fixture
async def proxy(stack):
    async with running_proxy(stack.gateway.url) as proxy:
        yield proxy


@pytest.fixture
def other_gateway(stack):
    """Starts a gateway with other settings, on the shared workers but for those in `own`."""

    @asynccontextmanager
    async def start(own=(), **options):
        shared = {role: getattr(stack, role) for role in WORKERS if role not in own}
        async with running_stack(stack.model, running=shared, **options) as other:
            yield other

    return start
