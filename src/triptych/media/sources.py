"""Gets the bytes of an `Image` message."""

import base64
import binascii
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote_to_bytes

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.serving.settings import Limits

URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def check_image_count(count: int, limits: Limits) -> None:
    if count > limits.max_images:
        raise InvalidRequest(
            f"the request has {count} images, over the limit of {limits.max_images} (--max-images)"
        )


@contextmanager
def blaming_image(index: int) -> Iterator[None]:
    """Say which of a request's images an error is about."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"image {index + 1}: {error}") from None


def image_bytes(image: pb.Image, limits: Limits) -> bytes:
    if image.detail not in pb.ImageDetail.values():
        raise InvalidRequest(f"detail {image.detail} is not known")
    data = _read_data_url(image.url) if image.HasField("url") else image.data
    if not data:
        raise InvalidRequest("it has no bytes")
    if len(data) > limits.max_image_bytes:
        raise InvalidRequest(
            f"its {len(data)} bytes are over the limit of {limits.max_image_bytes} "
            "(--max-image-bytes)"
        )
    return data


def _read_data_url(url: str) -> bytes:
    header, _, payload = url.lstrip().partition(",")
    if not header.lower().startswith("data:"):
        raise InvalidRequest("image URLs are not supported; send the bytes or a data: URL")
    data = unquote_to_bytes(payload)
    if not header.lower().rstrip().endswith("base64"):
        return data
    # Line breaks, the URL-safe alphabet and missing padding are all common.
    data = data.translate(URL_SAFE_TO_STANDARD, delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        raise InvalidRequest("its data: URL is not valid base64") from None
