"""What a real browser lets pages do, with the gateway's defaults."""

import asyncio
from contextlib import closing

import pytest
from playwright.async_api import expect

from tests.gateway.page.browser import chromium
from tests.gateway.page.chat_page import ChatPage
from tests.support.nginx import nginx

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
async def page():
    """Over plain HTTP to a domain, a browser does not say whether a request is cross-site."""
    async with chromium("--host-resolver-rules=MAP *.example 127.0.0.1") as browser:
        yield await browser.new_page()


async def test_another_sites_page_cannot_ask(page, stack):
    def serve_page(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi")

    url = f"{stack.gateway.url}/v1/chat/completions"
    batches = stack.prefill.describe().load.batches
    with closing(await asyncio.start_server(serve_page, "127.0.0.1", 0)) as site:
        await page.goto(f"http://other.example:{site.sockets[0].getsockname()[1]}/")
        send = """([url, options]) => fetch(url, {method: "POST", ...options,
            body: '{"messages": [{"role": "user", "content": "Hi"}]}'}).catch(() => {})"""
        for options in ({"mode": "no-cors"}, {}, {"headers": {"x-triptych-page": "1"}}):
            await page.evaluate(send, [url, options])
    assert stack.prefill.describe().load.batches == batches


async def test_a_domain_that_points_at_the_gateway_gets_no_page(page, stack):
    response = await page.goto(stack.gateway.url.replace("127.0.0.1", "other.example"))
    assert response.status == 403


async def test_the_page_works_behind_nginx_with_its_defaults(page, stack, tmp_path):
    with nginx(tmp_path, stack.gateway.url) as url, ChatPage(page, url) as chat:
        await chat.open(url.replace("127.0.0.1", "chat.example") + "/")
        await chat.ask("Hi")
        await expect(page.get_by_text("Hello.", exact=True).first).to_be_visible()
