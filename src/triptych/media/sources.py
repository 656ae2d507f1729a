"""Gets the bytes of one of a request's files, from wherever its message says they are."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from triptych import v1 as pb
from triptych.errors import InvalidRequest, Unavailable
from triptych.media.budgets import FileBudget, IncomingFile, check_file_size
from triptych.media.data_urls import FRAME_LIST, decode_data_url
from triptych.media.fetch import OWN_TROUBLE, fetch
from triptych.protocol.names import modality_name
from triptych.settings import MIB, MediaSettings

BATCH_BYTES = 4 * MIB

Attachment = pb.Image | pb.Document | pb.Video | pb.Audio


def modality_of(source: Attachment) -> "pb.Modality.ValueType":
    if isinstance(source, pb.Image):
        return source.modality
    by_type = {pb.Video: pb.MODALITY_VIDEO, pb.Audio: pb.MODALITY_AUDIO}
    return by_type.get(type(source), pb.MODALITY_UNSPECIFIED)


@contextmanager
def naming_in_errors(name: str) -> Iterator[None]:
    """Say which of a request's files an error is about."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{name}: {error}") from None
    except Unavailable as error:
        raise Unavailable(f"{name}: {error}") from None


async def file_bytes(
    source: Attachment, settings: MediaSettings, budget: FileBudget | None = None
) -> bytes:
    """Return the file, within the limits. It is counted in `budget`, if there is one."""
    kind = "document" if isinstance(source, pb.Document) else modality_name(modality_of(source))
    if source.HasField("url"):
        file = IncomingFile(settings, budget, kind)
        data = await _read_url(source.url.strip(), settings, budget, file)
    else:
        data = source.data
        check_file_size(data, len(data), settings, kind)
        if budget:
            budget.add_file_bytes(len(data))
    if not data:
        raise InvalidRequest("it has no bytes")
    return data


async def _read_url(
    url: str, settings: MediaSettings, budget: FileBudget | None, file: IncomingFile
) -> bytes:
    if budget:
        budget.add_url(url)
    beginning = url[:8].lower()
    if beginning.startswith(("http://", "https://")):
        await fetch(url, settings, file)
    elif url.startswith(FRAME_LIST):
        file.write(url.encode())
    elif beginning.startswith("data:"):
        await _copy(decode_data_url(url), file)
    elif beginning == "file:///":
        await _copy(_read_file(unquote(url[len("file://") :]), settings), file)
    else:
        raise InvalidRequest("its URL must begin with data:, http://, https:// or file:///")
    return file.content()


async def _copy(pieces: Iterator[bytes], file: IncomingFile) -> None:
    """Make the pieces on a thread, but count them on the event loop, which owns the budget."""
    while batch := await asyncio.to_thread(_next_batch, pieces):
        file.write(batch)


def _next_batch(pieces: Iterator[bytes]) -> bytes:
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= BATCH_BYTES:
            break
    return bytes(batch)


def _read_file(name: str, settings: MediaSettings) -> Iterator[bytes]:
    folder = settings.allowed_media_path
    try:
        path = Path(name).resolve()
        # One message for all, so that a caller cannot learn which files exist elsewhere.
        if folder and path.is_relative_to(folder.expanduser().resolve()) and path.is_file():
            with path.open("rb") as file:
                while piece := file.read(BATCH_BYTES):
                    yield piece
            return
    except OSError as error:
        if error.errno in OWN_TROUBLE:
            raise Unavailable(f"it cannot be read just now: {error.strerror}") from None
    except (RuntimeError, ValueError):  # a loop of links, a null byte
        pass
    raise InvalidRequest("it is not a readable file under --allowed-media-path")
