"""Decodes an image file. The gateway and the encoder must agree, so both decode here."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import TypeGuard

import pillow_heif
from PIL import (
    ExifTags,
    IcoImagePlugin,
    Image,
    ImageSequence,
    PngImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from triptych.errors import InvalidRequest
from triptych.media import jpeg
from triptych.media.colours import colour_correction, strips, to_srgb
from triptych.settings import MIB, Limits

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
# What Pillow tries: those, with our reader for JPEG, and icons, which hold PNG or BMP files.
READERS = (jpeg.READER, *(name for name in FORMATS if name != "JPEG"), "ICO")

# What turns a picture upright, by its EXIF orientation.
TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
QUARTER_TURNS = {TURNS[orientation] for orientation in (5, 6, 7, 8)}  # swap width and height

LONGEST_SIDE = 1_000_000  # each line costs memory, however few pixels it has
MOST_TIFF_FRAMES = 1000
TIFF_PREVIEW_OR_MASK = 0b101  # bits of a frame's NewSubfileType

# The peak of `load_picture`: the decoded image, its converted copy, and the codec's own buffers.
DECODING_BYTES_PER_PIXEL = {"PNG": 8, "GIF": 8, "BMP": 8, "JPEG": 12, "TIFF": 12}
MOST_DECODING_BYTES_PER_PIXEL = 20
DECODING_BYTES_PER_LINE = 16  # Pillow keeps a pointer to each line of each copy

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
PngImagePlugin.MAX_TEXT_CHUNK = 16 * MIB  # image editors' histories pass Pillow's 1 MiB
warnings.filterwarnings("ignore", module=r"PIL\.")  # a caller's odd file is not for our log


@dataclass(frozen=True)
class PictureHeader:
    """What an image file says of itself, which is enough to refuse it or to make room for it."""

    size: tuple[int, int]  # the width and height of `load_picture`'s result
    decoding_bytes: int


def read_header(data: bytes, limits: Limits) -> PictureHeader:
    with _opened(data, limits) as file:
        image = _shown_frame(file, limits)
        width, height = image.size[::-1] if _turn(image) in QUARTER_TURNS else image.size
        per_pixel = DECODING_BYTES_PER_PIXEL.get(file.format or "", MOST_DECODING_BYTES_PER_PIXEL)
        decoding_bytes = per_pixel * width * height + DECODING_BYTES_PER_LINE * max(width, height)
        return PictureHeader((width, height), decoding_bytes)


def upright_size(data: bytes, limits: Limits) -> tuple[int, int]:
    return read_header(data, limits).size


def load_picture(data: bytes, limits: Limits) -> Image.Image:
    """Decode a file as a browser shows it: upright, 8-bit sRGB, and on a white ground."""
    try:
        return _decode(data, limits)
    except InvalidRequest:
        if not data.startswith(jpeg.START):
            raise
    return _decode_unended_jpeg(data, limits)


def was_misread_by_first_release(data: bytes, limits: Limits) -> bool:
    """Whether the first release made other pixels of this file, and may have stored those.

    It applied no colour profile, took an orientation from anywhere in the file, and always read
    the frame at which Pillow opens it.
    """
    with _opened(data, limits) as file, _opened(data, limits) as as_first_read:
        image = _shown_frame(file, limits)
        if image.tell() != as_first_read.tell() or _has_hidden_frame(image):
            return True
        if colour_correction(image):
            return True
        with suppress(Exception):  # it refused a file with damaged EXIF, and so stored nothing
            first_orientation = as_first_read.getexif().get(ExifTags.Base.Orientation)
            return TURNS.get(first_orientation) != TURNS.get(_orientation(image))
        return False


def _decode(data: bytes, limits: Limits) -> Image.Image:
    with _opened(data, limits) as file:
        image = _shown_frame(file, limits)
        turn = _turn(image)
        if _has_hidden_frame(image):
            image.seek(1)
            image.blend_op = PngImagePlugin.Blend.OP_SOURCE  # or the hidden one would show through
        image.load()
        picture = to_srgb(image)
        if picture is not image:
            image.close()  # or turning the picture would hold three copies
        return picture if turn is None else picture.transpose(turn)


def _decode_unended_jpeg(data: bytes, limits: Limits) -> Image.Image:
    """Decode a JPEG that lacks its end marker, unless it lacks some of its picture too.

    Pillow either refuses both kinds, or silently makes up what is missing. A picture that is
    whole is the same whatever follows it.
    """
    with_filler = _digest(_decode(data + jpeg.FILLER + jpeg.END, limits))
    picture = _decode(data + jpeg.END, limits)
    if _digest(picture) != with_filler or jpeg.lacks_scans(data):
        raise InvalidRequest("it cannot be decoded: the JPEG is truncated")
    return picture


def _digest(picture: Image.Image) -> bytes:
    digest = hashlib.sha256()
    for _, strip in strips(picture):
        digest.update(strip.tobytes())
    return digest.digest()


@contextmanager
def _opened(data: bytes, limits: Limits) -> Iterator[Image.Image]:
    """Open an image, and turn decoding errors into `InvalidRequest`."""
    # Opening a GIF or an icon already fills memory, so only Pillow's own guard comes in time. It
    # refuses twice this number, and is shared by the whole process, so it is only ever raised.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, limits.max_image_pixels)
    try:
        with Image.open(io.BytesIO(data), formats=READERS) as image:
            yield image
    except UnidentifiedImageError:
        raise InvalidRequest(
            f"it is not an image in one of {', '.join(FORMATS)} or ICO, nor embeddings "
            "in safetensors, or its header is damaged"
        ) from None
    except Image.DecompressionBombError:
        raise _too_many_pixels("its pixels", limits) from None
    except (InvalidRequest, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise InvalidRequest(f"it cannot be decoded: {error}") from None


def _shown_frame(file: Image.Image, limits: Limits) -> Image.Image:
    """Find the image that a viewer shows of a file, and check its size, without decoding it."""
    image = file
    if isinstance(file, IcoImagePlugin.IcoImageFile):
        image = file.ico.getimage(file.size)  # unlike the file, it knows a palette's transparency
    elif isinstance(file, TiffImagePlugin.TiffImageFile):
        file.seek(_only_page(file))
        file.info.pop("xmp", None)  # or Pillow would obey an orientation there
    if image.width * image.height > limits.max_image_pixels:
        raise _too_many_pixels(f"its {image.width} x {image.height} pixels", limits)
    if max(image.size) > LONGEST_SIDE:
        raise InvalidRequest(f"it has a side over the limit of {LONGEST_SIDE} pixels")
    return image


def _too_many_pixels(pixels: str, limits: Limits) -> InvalidRequest:
    return InvalidRequest(
        f"{pixels} are over the limit of {limits.max_image_pixels} (--max-image-pixels)"
    )


def _only_page(tiff: TiffImagePlugin.TiffImageFile) -> int:
    """The index of the frame that is a TIFF's page. Others may be previews or masks of it."""
    pages = [
        tiff.tell()
        for _ in islice(ImageSequence.Iterator(tiff), MOST_TIFF_FRAMES)
        if not tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & TIFF_PREVIEW_OR_MASK
    ]
    is_all_seen = tiff.tell() + 1 < MOST_TIFF_FRAMES
    if len(pages) > 1 or not is_all_seen:
        count = len(pages) if is_all_seen else f"{MOST_TIFF_FRAMES} or more"
        raise InvalidRequest(f"it is a TIFF of {count} pages; send each page as its own image")
    return pages[0] if pages else 0


def _has_hidden_frame(image: Image.Image) -> TypeGuard[PngImagePlugin.PngImageFile]:
    """Whether an animated PNG begins with a still that only viewers without animation show."""
    return isinstance(image, PngImagePlugin.PngImageFile) and bool(image.default_image)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What turns the image upright. Pillow does that to a TIFF by itself."""
    return None if image.format == "TIFF" else TURNS.get(_orientation(image))


def _orientation(image: Image.Image) -> object:
    """The orientation in the header's EXIF block. Like a browser, it ignores a damaged one.

    Pillow's `getexif` also looks in XMP, which browsers do not, and decodes a whole PNG to do so.
    """
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2.get(ExifTags.Base.Orientation)
    exif = Image.Exif()
    with suppress(Exception):  # of many kinds, as from the decoders
        exif.load(image.info.get("exif", b""))
        return exif.get(ExifTags.Base.Orientation)
    return None
