"""Finds the pages that lie on their side or upside down, by Tesseract's orientation detection."""

import asyncio
import os
import re
from asyncio.subprocess import PIPE

from triptych.media.sandbox.pool import ReaderPool
from triptych_cli.batch.items import BatchStopped
from triptych_cli.batch.sources.turning import previews, turned

COMMAND = ["tesseract", "-", "-", "--psm", "0", "--dpi", "200", "-c", "min_characters_to_try=10"]
VERDICT = re.compile(rb"Rotate: (\d+)\nOrientation confidence: ([\d.]+)")
NO_TEXT = b"Too few characters"
LEAST_CONFIDENCE = 1.0  # below it, a page is likelier upright than not


class PageTurner:
    """Turns a file's pages upright. Their pixels are read only in a reader process."""

    def __init__(self, readers: ReaderPool) -> None:
        self._readers = readers

    async def turn(self, path: str, choice: str) -> bytes | None:
        """A file of the chosen pages alone, or None if all of them are upright."""
        angles = [await angle_of(each) for each in await self._readers.call(previews, path, choice)]
        return await self._readers.call(turned, path, choice, angles) if any(angles) else None


async def angle_of(png: bytes) -> int:
    """By how many degrees to turn a page clockwise."""
    one_thread = os.environ | {"OMP_THREAD_LIMIT": "1"}
    try:
        process = await asyncio.create_subprocess_exec(
            *COMMAND, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=one_thread
        )
    except FileNotFoundError:
        raise BatchStopped("--upright needs Tesseract, which Debian has as tesseract-ocr") from None
    output, errors = await process.communicate(png)
    if verdict := VERDICT.search(output):
        return int(verdict[1]) if float(verdict[2]) >= LEAST_CONFIDENCE else 0
    if NO_TEXT in errors:
        return 0
    raise BatchStopped(f"Tesseract failed: {errors.decode(errors='replace').strip()[:300]}")
