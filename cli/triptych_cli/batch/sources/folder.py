"""A folder as a batch: the same question about each file, or about each page."""

import asyncio
import hashlib
import os
import stat
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from triptych.errors import InvalidRequest, TriptychError
from triptych.media import pdf
from triptych.media.sandbox.pool import ReaderPool
from triptych_cli.batch.items import CHAT_COMPLETIONS, PAGE_MARK, BatchItem
from triptych_cli.batch.question import (
    HEAD_BYTES,
    TIFF_SIGNATURES,
    FileQuestion,
    kind_by_name,
)
from triptych_cli.batch.sources.pages import cut_page, list_pages, read_texts
from triptych_cli.batch.sources.upright import PageTurner
from triptych_cli.batch.sources.walk import walk
from triptych_cli.batch.upload import FileStamp, Upload

READER_SECONDS = 30
SMALL_DOCUMENT_BYTES = 2**20  # sending one whole for each page costs less than cutting it up


class FolderSource:
    """The files under a folder, or one file, with what to ask about each."""

    tries_twice = False

    def __init__(
        self,
        root: Path,
        question: FileQuestion,
        pages: str,
        per_page: bool,
        left_out: Sequence[Path],
        follow_links: bool,
        upright: bool = False,
    ) -> None:
        self.options: object = [question.identity(), pages, per_page, *["upright"] * upright]
        self.max_tokens = question.max_tokens
        self.question = question
        self.skipped: list[str] = []  # each with its reason
        self._root = root
        self._follow_links = follow_links
        self._pages = pages
        self._per_page = per_page
        self._left_out = [path.stat() for path in left_out if os.access(path, os.F_OK)]
        self._readers = ReaderPool(READER_SECONDS)
        self._cutting = asyncio.Semaphore(os.cpu_count() or 1)  # each reader holds the whole file
        self._turner = PageTurner(self._readers) if upright else None

    async def items(self) -> AsyncIterator[BatchItem]:
        is_folder = self._root.is_dir()
        base = self._root if is_folder else self._root.parent
        for path in walk(self._root, self._may_follow) if is_folder else [str(self._root)]:
            name = _relative_name(path, base)
            if self._is_left_out(path) or not self._wants(path, name):
                continue
            route = self.question.route or CHAT_COMPLETIONS
            item = BatchItem(name, name, path, name, route, wants_json=bool(self.question.schema))
            if not self._per_page:
                yield item
                continue
            async for page in self._pages_of(item):
                yield page

    async def digest(self, item: BatchItem) -> str:
        if item.digest:
            return item.digest
        with _open(item.path) as file:
            return await _digest(file)

    @asynccontextmanager
    async def upload(self, item: BatchItem) -> AsyncIterator[Upload]:
        with _open(item.path) as file:
            stamp = item.stamp or FileStamp.of(file)
            kind = _kind_of(item.path, file.read(HEAD_BYTES))
            digest = item.digest or await _digest(file)
            around = partial(_upload, self._question_for(item), digest)
            content = await self._rewritten(item, kind, stamp)
            if not content:
                yield around(file, stamp, kind, self._choice(item))
                return
            stamp.check(file)
            with TemporaryFile() as scratch:
                scratch.write(content)
                scratch.flush()
                del content  # it stays on disk while the request waits
                yield around(scratch, FileStamp.of(scratch), kind, "")

    async def page_texts(self, item: BatchItem) -> list[str]:
        """The text layer of each page that the item stands for. Only a PDF has any."""
        async with self._cutting:
            with suppress(TriptychError, OSError):
                if kind_by_name(item.path) in ("document", None):
                    return await self._readers.call(read_texts, item.path, self._choice(item))
        return []

    def _choice(self, item: BatchItem) -> str:
        return str(item.page or self._pages)

    def _wants(self, path: str, name: str) -> bool:
        return True

    def _question_for(self, item: BatchItem) -> FileQuestion:
        return self.question

    async def _rewritten(self, item: BatchItem, kind: str, stamp: FileStamp) -> bytes | None:
        """A file of the item's pages alone, if some had to be turned, or if that is far smaller."""
        turner = self._turner if kind in ("document", "image") else None
        is_large = item.page and stamp.size > SMALL_DOCUMENT_BYTES
        if not (turner or is_large):
            return None
        async with self._cutting:
            with suppress(TriptychError):  # the gateway then gets the file, and names its fault
                if turner and (turned := await turner.turn(item.path, self._choice(item))):
                    return turned
                if is_large and item.page:
                    return await self._readers.call(cut_page, item.path, item.page)
        return None

    async def _pages_of(self, item: BatchItem) -> AsyncIterator[BatchItem]:
        """A document's pages. Any other file, and a document that cannot be read, is one item."""
        numbers: Sequence[int] = ()
        try:
            with _open(item.path) as file:
                if _kind_of(item.path, file.read(HEAD_BYTES)) == "document":
                    item = replace(item, stamp=FileStamp.of(file), digest=await _digest(file))
                    numbers = await self._readers.call(list_pages, item.path, self._pages)
        except InvalidRequest as error:
            item = replace(item, problem=str(error))
        except OSError as error:
            item = replace(item, problem=f"it cannot be read: {error.strerror}")
        if not numbers:
            yield item
        for number in numbers:
            custom_id = f"{item.name}{PAGE_MARK}{number}"
            yield replace(item, custom_id=custom_id, label=custom_id, page=number)

    def _may_follow(self, link: str) -> bool:
        """A folder that came from someone else may link to the user's private files."""
        target = Path(os.path.realpath(link))
        if self._follow_links or target.is_relative_to(self._root.resolve()):
            return True
        name = _relative_name(link, self._root)
        self.skipped.append(f"{name}: skipped, as it leads out of the folder (see --follow-links)")
        return False

    def _is_left_out(self, path: str) -> bool:
        with suppress(OSError):
            return any(os.path.samestat(Path(path).stat(), each) for each in self._left_out)
        return False


def _upload(
    question: FileQuestion, digest: str, file: IO[bytes], stamp: FileStamp, kind: str, pages: str
) -> Upload:
    around = partial(FileQuestion.around_file, kind=kind, pages=pages)
    return Upload(file, stamp, digest, (0, stamp.size), True, *around(question), around)


def _relative_name(path: str, base: Path) -> str:
    r"""JSON is Unicode, so a byte that is not UTF-8 is written out, as \xe9."""
    return os.fsencode(os.path.relpath(path, base)).decode(errors="backslashreplace")


def _open(path: str) -> IO[bytes]:
    """Without O_NONBLOCK, opening a named pipe would wait for a writer."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(0, "Not a regular file")
    return os.fdopen(descriptor, "rb")


async def _digest(file: IO[bytes]) -> str:
    file.seek(0)
    digest = await asyncio.to_thread(hashlib.file_digest, file, "sha256")  # type: ignore[arg-type]
    return digest.hexdigest()


def _kind_of(path: str, head: bytes) -> str:
    """A file of no known kind goes as an image, and the gateway says if it is none."""
    if head.startswith(TIFF_SIGNATURES) or pdf.is_pdf(head):
        return "document"
    return kind_by_name(path) or "image"
