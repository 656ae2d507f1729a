"""Gets the bytes of an `Image` message, from wherever it says they are."""

import asyncio
import base64
import binascii
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.fetch import fetch
from triptych.settings import MediaSettings

URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


@contextmanager
def naming_image_in_errors(index: int) -> Iterator[None]:
    """Say which of a request's images an error is about."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"image {index + 1}: {error}") from None


async def image_bytes(image: pb.Image, settings: MediaSettings) -> bytes:
    if image.HasField("url"):
        data = await _read_url(image.url.strip(), settings)
    else:
        data = image.data
    if not data:
        raise InvalidRequest("it has no bytes")
    if len(data) > settings.max_image_bytes:
        raise InvalidRequest(
            f"it is over the limit of {settings.max_image_bytes} bytes (--max-image-bytes)"
        )
    return data


async def _read_url(url: str, settings: MediaSettings) -> bytes:
    beginning = url[:8].lower()
    if beginning.startswith(("http://", "https://")):
        return await fetch(url, settings)
    if beginning.startswith("data:"):
        return await asyncio.to_thread(_read_data_url, url)
    if beginning == "file:///":
        return await asyncio.to_thread(_read_file, unquote(url[len("file://") :]), settings)
    raise InvalidRequest("its URL must begin with data:, http://, https:// or file:///")


def _read_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    if "base64" not in header.lower():
        return data
    # Line breaks, the URL-safe alphabet and missing padding are all common.
    data = data.translate(URL_SAFE_TO_STANDARD, delete=b" \t\r\n").rstrip(b"=")
    if data.startswith((b"b'", b'b"')):
        raise InvalidRequest("its data: URL holds Python's b'...'; call .decode() on the base64")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        raise InvalidRequest("its data: URL is not valid base64") from None


def _read_file(name: str, settings: MediaSettings) -> bytes:
    folder = settings.allowed_media_path
    try:
        path = Path(name).resolve()
        # One message for all, so that a caller cannot learn which files exist elsewhere.
        if folder and path.is_relative_to(folder.expanduser().resolve()) and path.is_file():
            with path.open("rb") as file:
                return file.read(settings.max_image_bytes + 1)
    except (OSError, RuntimeError, ValueError):  # no permission, a loop of links, a null byte
        pass
    raise InvalidRequest("it is not a readable file under --allowed-media-path")
