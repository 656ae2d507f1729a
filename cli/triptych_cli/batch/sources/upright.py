"""Finds the pages that lie on their side or upside down, by the way up that Tesseract reads best.

Its own orientation detection is faster, but it turned over one upright receipt in seven.
"""

import asyncio
import os
from asyncio.subprocess import PIPE
from typing import NamedTuple

from triptych.media.sandbox.pool import ReaderPool
from triptych_cli.batch.items import BatchStopped
from triptych_cli.batch.sources.turning import previews, turned, turned_preview

# As one block, since its layout analysis would read a page on its side as vertical text.
COMMAND = ["tesseract", "-", "-", "--psm", "6", "--dpi", "200", "-c", "tessedit_do_invert=0", "tsv"]
SURE_WORD = 80  # Tesseract's confidence, out of 100
LEAST_CHARACTERS = 20  # fewer can be read in any page by chance
MARGIN = 2  # how many times better another way up must read


class Legibility(NamedTuple):
    """How many characters Tesseract read on a page, and how many of them it was sure of."""

    characters: int
    sure: int

    @property
    def is_fluent(self) -> bool:
        return self.sure >= max(LEAST_CHARACTERS, self.characters / 2)


class PageTurner:
    """Turns a file's pages upright. Their pixels are read only in a reader process."""

    def __init__(self, readers: ReaderPool) -> None:
        self._readers = readers

    async def turn(self, path: str, choice: str) -> bytes | None:
        """A file of the chosen pages alone, or None if all of them are upright."""
        pages = await self._readers.call(previews, path, choice)
        angles = [await self._angle_of(page) for page in pages]
        return await self._readers.call(turned, path, choice, angles) if any(angles) else None

    async def _angle_of(self, png: bytes) -> int:
        """By how many degrees to turn a page clockwise."""
        readings = {0: await read(png)}
        for angle in (90, 270, 180):
            if not any(each.is_fluent for each in readings.values()):
                readings[angle] = await read(await self._readers.call(turned_preview, png, angle))
        best = max(readings, key=lambda angle: readings[angle].sure)
        return (
            best if readings[best].sure >= max(LEAST_CHARACTERS, MARGIN * readings[0].sure) else 0
        )


async def read(png: bytes) -> Legibility:
    one_thread = os.environ | {"OMP_THREAD_LIMIT": "1"}
    try:
        process = await asyncio.create_subprocess_exec(
            *COMMAND, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=one_thread
        )
    except FileNotFoundError:
        raise BatchStopped("--upright needs Tesseract, which Debian has as tesseract-ocr") from None
    table, errors = await process.communicate(png)
    if process.returncode:
        raise BatchStopped(f"Tesseract failed: {errors.decode(errors='replace').strip()[:300]}")
    words = [line.split(b"\t")[-2:] for line in table.splitlines()[1:]]
    sure = [word for score, word in words if float(score) >= SURE_WORD and len(word) > 2]
    return Legibility(sum(len(word) for _, word in words), sum(map(len, sure)))
