"""Counts the memory that images take, against the limits on a file, a request and a service."""

import io

from triptych.errors import InvalidRequest
from triptych.rpc.admission import Reservation, WaitingLine
from triptych.settings import Limits

# Ours, the one in the gRPC message that brought it or takes it on, and two in gRPC's buffers.
COPIES_OF_A_FILE = 4
SIGNATURE_BYTES = 9  # enough to tell embeddings from an image


def is_safetensors(data: bytes) -> bool:
    return data[8:9] == b"{" and int.from_bytes(data[:8], "little") < 2**32


def check_file_size(beginning: bytes, size: int, limits: Limits, kind: str) -> None:
    """Embeddings are far larger than their image, so only the request's limit bounds them."""
    kind = "request" if is_safetensors(beginning) else kind
    limit = {
        "request": limits.max_request_bytes,
        "image": limits.max_image_bytes,
        "document": limits.max_document_bytes,
        "video": limits.max_video_bytes,
        "audio": limits.max_audio_bytes,
    }[kind]
    if size > limit:
        raise InvalidRequest(f"it is over the limit of {limit} bytes (--max-{kind}-bytes)")


class FileBudget:
    """The count of one request's image files, which grows as their bytes arrive."""

    def __init__(self, limits: Limits, memory: Reservation) -> None:
        self._limit = limits.max_request_bytes
        self._memory = memory
        self._file_bytes = 0
        self._counted_ahead = 0

    def add_url(self, url: str) -> None:
        """Count a URL, which stays in its request, and the file that it holds if it is base64.

        Both at once, or a flood of requests could each take a part and then all be refused.
        """
        ahead = COPIES_OF_A_FILE * len(url) * 3 // 4
        self._memory.add(len(url) + ahead)
        self._counted_ahead += ahead

    def add_file_bytes(self, size: int) -> None:
        self._file_bytes += size
        if self._file_bytes > self._limit:
            raise InvalidRequest(
                f"with it the images are over the limit of {self._limit} bytes "
                "(--max-request-bytes)"
            )
        uncounted = COPIES_OF_A_FILE * size - self._counted_ahead
        self._counted_ahead = max(0, -uncounted)
        if uncounted > 0:
            self._memory.add(uncounted)


class IncomingFile:
    """A file that arrives in pieces, and is refused as soon as it passes a limit."""

    def __init__(self, limits: Limits, budget: FileBudget | None, kind: str) -> None:
        self.announced_size = 0  # what its sender says that it will come to
        self._limits = limits
        self._budget = budget
        self._kind = kind
        self._beginning = b""
        self._content = io.BytesIO()

    def write(self, piece: bytes) -> None:
        self._beginning = (self._beginning + piece[:SIGNATURE_BYTES])[:SIGNATURE_BYTES]
        size = self._content.tell() + len(piece)
        if size >= SIGNATURE_BYTES:
            expected_size = max(size, self.announced_size)
            check_file_size(self._beginning, expected_size, self._limits, self._kind)
        if self._budget:
            self._budget.add_file_bytes(len(piece))
        self._content.write(piece)

    def content(self) -> bytes:
        return self._content.getvalue()


class PixelMemory:
    """The part of `--max-queued-bytes` that a service's decoded images may take: one half.

    A file of kilobytes can decode to hundreds of megabytes, so images wait their turn as files.
    They are never refused here: one for which there is no room goes when it can go by itself.
    """

    def __init__(self, limits: Limits) -> None:
        self._limit = limits.max_queued_bytes // 2
        self._used = 0
        self._line = WaitingLine()

    async def take(self, size: int, memory: Reservation) -> "PixelShare":
        """Wait for room, and add it to a request's reservation."""

        def fits() -> bool:
            return not self._used or (self._used + size <= self._limit and memory.fits(size))

        await self._line.wait(size, fits)
        memory.add_regardless(size)
        self._used += size
        return PixelShare(self, memory, size)

    def give_back(self, size: int) -> None:
        self._used -= size
        self._line.wake()


class PixelShare:
    """One image's share of the `PixelMemory`, all of which is given back when its `with` ends."""

    def __init__(self, whole: PixelMemory, memory: Reservation, size: int) -> None:
        self._whole = whole
        self._memory = memory
        self._size = size

    def __enter__(self) -> "PixelShare":
        return self

    def __exit__(self, *error: object) -> None:
        self.shrink_to(0)

    def shrink_to(self, size: int) -> None:
        freed = max(0, self._size - size)
        self._size -= freed
        self._memory.release(freed)
        self._whole.give_back(freed)
