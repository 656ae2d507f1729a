"""A request's body that stays on disk, so that no size or number of files fills the memory."""

import base64
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import IO, NamedTuple, Self

from triptych_cli.batch.question import FileQuestion

CHUNK_BYTES = 3 * 2**15  # a multiple of three, so that the chunks' base64 can be joined


class FileChanged(Exception):
    """A file was written to between being hashed and being sent."""


class FileStamp(NamedTuple):
    """What changes when a file is written to or replaced."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: IO[bytes]) -> Self:
        status = os.fstat(file.fileno())
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)

    def check(self, file: IO[bytes]) -> None:
        if self.of(file) != self:
            raise FileChanged


@dataclass(frozen=True)
class Upload:
    """A span of an open file, with the JSON that goes around it. It can be sent many times."""

    file: IO[bytes]
    stamp: FileStamp
    digest: str  # of the content that the result will stand for
    span: tuple[int, int]
    as_base64: bool = False
    before: bytes = b""
    after: bytes = b""
    around: Callable[[FileQuestion], tuple[bytes, bytes]] | None = None  # for a folder's file

    def asking(self, question: FileQuestion) -> Self:
        """The same file, with another question."""
        assert self.around
        before, after = self.around(question)
        return replace(self, before=before, after=after)

    @property
    def size(self) -> int:
        start, end = self.span
        content = (end - start + 2) // 3 * 4 if self.as_base64 else end - start
        return len(self.before) + content + len(self.after)

    async def chunks(self) -> AsyncIterator[bytes]:
        """Raises `FileChanged` before the body is whole, so the gateway never answers it."""
        start, end = self.span
        ready = self.before
        for offset in range(start, end, CHUNK_BYTES):
            if offset > start:
                yield ready
                ready = b""
            chunk = os.pread(self.file.fileno(), min(CHUNK_BYTES, end - offset), offset)
            self.stamp.check(self.file)
            ready += base64.b64encode(chunk) if self.as_base64 else chunk
        yield ready + self.after
