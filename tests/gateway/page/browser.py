"""Headless Chromium."""

import os
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.support.tools import tool

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@asynccontextmanager
async def chromium(*flags):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=tool("chromium"),
            args=[
                *QUIET,
                *flags,
                "--disable-gpu",  # an emulated one takes the CPU from the stack
                "--disable-smooth-scrolling",  # it stops short if the list grows meanwhile
            ],
            chromium_sandbox=os.geteuid() != 0,
        )
        try:
            yield browser
        finally:
            await browser.close()
