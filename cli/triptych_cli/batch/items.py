"""What a batch is made of, whether it comes from a folder or from a batch file."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from triptych.errors import InvalidRequest
from triptych_cli.batch.upload import FileStamp, Upload

CHAT_COMPLETIONS = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"
ROUTES = (
    *(CHAT_COMPLETIONS, "/v1/responses", "/v1/completions", EMBEDDINGS),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
PAGE_MARK = "#page="  # between a file's path and a page's number, as in a link to a PDF's page

# The codes of errors. A rerun does not send a request again after a permanent one.
INVALID = InvalidRequest.code.lower()
ANSWER_CUT = "answer_cut"
UNREADABLE = "unreadable"
PROXY_LIMIT = "proxy_limit"
PERMANENT_CODES = (INVALID, ANSWER_CUT, "context_length_exceeded")


class BatchStopped(Exception):
    """A fault that every request would meet, so the run ends and records no failure for it."""


@dataclass(frozen=True)
class BatchItem:
    """One file, page or line, which gets one line of the output. It holds none of the content."""

    custom_id: str | None  # None for a line that has no usable one
    label: str  # what messages call it
    path: str
    name: str = ""  # the relative path of a folder's file
    route: str = CHAT_COMPLETIONS
    problem: str = ""  # why it cannot be sent
    digest: str = ""  # of its content, if finding the item meant reading that
    stamp: FileStamp | None = None  # of its file, when that digest was taken
    page: int | None = None
    span: tuple[int, int] = (0, 0)  # where a line's body starts and ends in the file, in bytes
    wants_json: bool = False  # an answer that is cut short is then of no use
    is_second_try: bool = False  # after an answer that was cut short


class BatchSource(Protocol):
    """The input of a run. Its methods raise `OSError` for a file that cannot be read."""

    options: object  # all that shapes every answer, apart from the model and `max_tokens`
    max_tokens: int | None
    tries_twice: bool  # whether it has another way to ask, for an answer that is cut short

    def items(self) -> AsyncIterator[BatchItem]:
        """Yield every item, the bad ones too."""

    async def digest(self, item: BatchItem) -> str:
        """A hash of the item's content as it is now."""

    def upload(self, item: BatchItem) -> AbstractAsyncContextManager[Upload]:
        """The body of the item's request."""
