"""Decodes an image file. The gateway and the encoder must agree, so both decode here."""

import hashlib
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeGuard

import pillow_heif
from PIL import (
    ExifTags,
    IcoImagePlugin,
    Image,
    PngImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from triptych.errors import InvalidRequest
from triptych.media.image import jpeg
from triptych.media.image.colours import colour_correction, strips, to_srgb
from triptych.media.image.header_quirks import HeaderQuirks
from triptych.media.image.tiff import frame_of_page, page_frames
from triptych.media.pages import select_pages
from triptych.settings import DEFAULT_MAX_PIXELS, MIB, Limits

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
# What Pillow tries: those, with our reader for JPEG, and icons, which hold PNG or BMP files.
READERS = (jpeg.READER, *(name for name in FORMATS if name != "JPEG"), "ICO")

# What turns an image upright, by its EXIF orientation.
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
SAMPLE_SIDE = 224
JPEG_REDUCTIONS = (2, 4, 8)  # a JPEG can be decoded at these fractions of its sides

# The peak of `load_image`: the decoded image, its converted copy, and the codec's own buffers.
DECODING_BYTES_PER_PIXEL = {"PNG": 8, "GIF": 8, "BMP": 8, "JPEG": 12, "TIFF": 12}
MOST_DECODING_BYTES_PER_PIXEL = 20
PROGRESSIVE_BYTES_PER_PIXEL = 6  # such a JPEG's coefficients are all held, at any reduction
DECODING_BYTES_PER_LINE = 16  # Pillow keeps a pointer to each line of each copy

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
PngImagePlugin.MAX_TEXT_CHUNK = 16 * MIB  # image editors' histories pass Pillow's 1 MiB
warnings.filterwarnings("ignore", module=r"PIL\.")  # a caller's odd file is not for our log


@dataclass(frozen=True)
class ImageHeader:
    """What an image file says of itself, which is enough to refuse it or to make room for it."""

    size: tuple[int, int]  # the upright width and height
    decoding_bytes: int
    reductions: tuple[int, ...] = (1,)  # by how much its sides may be divided as it is decoded
    unreduced_bytes: int = 0  # what decoding takes on top, if it is reduced

    def decoding_bytes_at(self, reduction: int) -> int:
        return self.decoding_bytes // reduction**2 + self.unreduced_bytes


def sample_image() -> bytes:
    """A small JPEG, for a service to warm up on."""
    Image.new("RGB", (SAMPLE_SIDE, SAMPLE_SIDE), "grey").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def reduced_size(size: tuple[int, int], reduction: int) -> tuple[int, int]:
    return math.ceil(size[0] / reduction), math.ceil(size[1] / reduction)


def read_page_headers(
    data: bytes, limits: Limits, choice: str
) -> tuple[int, list[tuple[int, ImageHeader]]]:
    """How many pages the file has, and the number and header of each chosen one."""
    with _opened(data, limits) as file:
        frames = list(page_frames(file)) or [0]
        numbers = select_pages(choice, len(frames), limits.max_pages)
        return len(frames), [
            (each, _header(file, data, limits, frames[each - 1])) for each in numbers
        ]


def load_image(data: bytes, limits: Limits, page: int = 1, reduction: int = 1) -> Image.Image:
    """Decode a file as a browser shows it: upright, 8-bit sRGB, and on a white ground."""
    try:
        return _decode(data, limits, page, reduction)
    except InvalidRequest:
        if not data.startswith(jpeg.START):
            raise
    return _decode_unended_jpeg(data, limits, reduction)


def reading_revision(data: bytes, limits: Limits, page: int = 1) -> int:
    """When the reading of this file last changed. A store may hold embeddings of earlier ones."""
    with _opened(data, limits) as file, _opened(data, limits) as as_pillow_reads:
        image = _shown_frame(file, limits, frame_of_page(file, page))
        if HeaderQuirks.of(image, data):
            return 2
        # Revision 1 came with colour profiles, and with the frame and the turn that viewers take.
        if image.tell() != as_pillow_reads.tell() or _has_hidden_frame(image):
            return 1
        if colour_correction(image):
            return 1
        with suppress(Exception):  # a file with damaged EXIF was refused, so nothing was stored
            orientation = as_pillow_reads.getexif().get(ExifTags.Base.Orientation)
            return int(TURNS.get(orientation) != TURNS.get(_orientation(image)))
        return 0


def _header(file: Image.Image, data: bytes, limits: Limits, frame: int) -> ImageHeader:
    image = _shown_frame(file, limits, frame)
    size = _stretched_size(image, HeaderQuirks.of(image, data), limits)
    width, height = size[::-1] if _turn(image) in QUARTER_TURNS else size
    per_pixel = DECODING_BYTES_PER_PIXEL.get(file.format or "", MOST_DECODING_BYTES_PER_PIXEL)
    decoding_bytes = per_pixel * width * height + DECODING_BYTES_PER_LINE * max(width, height)
    reductions = _reductions(image, limits)
    holds_coefficients = reductions != (1,) and image.info.get("progressive")
    unreduced_bytes = PROGRESSIVE_BYTES_PER_PIXEL * width * height if holds_coefficients else 0
    return ImageHeader((width, height), decoding_bytes, reductions, unreduced_bytes)


def _stretched_size(image: Image.Image, quirks: HeaderQuirks, limits: Limits) -> tuple[int, int]:
    width, height = quirks.stretched(image.size)
    if (width, height) != image.size and width * height > limits.max_image_pixels:
        raise _too_many_pixels(f"its {width} x {height} square pixels", limits)
    return width, height


def _decode(data: bytes, limits: Limits, page: int, reduction: int) -> Image.Image:
    with _opened(data, limits) as file:
        image = _shown_frame(file, limits, frame_of_page(file, page))
        turn, quirks = _turn(image), HeaderQuirks.of(image, data)
        if (reduction := max(reduction, *_reductions(image, limits)[:1])) > 1:
            image.draft(None, (image.width // reduction, image.height // reduction))
        if _has_hidden_frame(image):
            image.seek(1)
            image.blend_op = PngImagePlugin.Blend.OP_SOURCE  # or the hidden one would show through
        image.load()
        size = _stretched_size(image, quirks, limits)
        rgb = to_srgb(image, quirks)
        if rgb is not image:
            image.close()  # or turning the image would hold three copies
        if box := quirks.drawn_box:
            drawn, rgb = rgb.crop(box), Image.new("RGB", size, "white")
            rgb.paste(drawn, box)
        if size != rgb.size:
            rgb = rgb.resize(size)
        return rgb if turn is None else rgb.transpose(turn)


def _decode_unended_jpeg(data: bytes, limits: Limits, reduction: int) -> Image.Image:
    """Decode a JPEG that lacks its end marker, unless it lacks some of its pixels too.

    Pillow either refuses both kinds, or silently makes up what is missing. An image that is
    whole is the same whatever follows it.
    """
    with_filler = _digest(_decode(data + jpeg.FILLER + jpeg.END, limits, 1, reduction))
    rgb = _decode(data + jpeg.END, limits, 1, reduction)
    if _digest(rgb) != with_filler or jpeg.lacks_scans(data):
        raise InvalidRequest("it cannot be decoded: the JPEG is truncated")
    return rgb


def _digest(rgb: Image.Image) -> bytes:
    digest = hashlib.sha256()
    for _, strip in strips(rgb):
        digest.update(strip.tobytes())
    return digest.digest()


@contextmanager
def _opened(data: bytes, limits: Limits) -> Iterator[Image.Image]:
    """Open an image, and turn decoding errors into `InvalidRequest`."""
    # Opening a GIF or an icon already fills memory, so only Pillow's own guard comes in time. It
    # refuses twice this number, and is shared by the whole process, so it is only ever raised.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, limits.max_image_pixels)
    try:
        with _open(data) as image:
            yield image
    except UnidentifiedImageError:
        raise InvalidRequest(
            f"it is not an image in one of {', '.join(FORMATS)} or ICO, nor a PDF, nor embeddings "
            "in safetensors, or its header is damaged"
        ) from None
    except Image.DecompressionBombError:
        raise _too_many_pixels("its pixels", limits) from None
    except (InvalidRequest, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise InvalidRequest(f"it cannot be decoded: {error}") from None


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=READERS)
    except Image.DecompressionBombError:
        if not data.startswith(jpeg.START):
            raise
        return jpeg.BareJpeg(io.BytesIO(data))  # it may yet be decoded at a reduced size


def _shown_frame(file: Image.Image, limits: Limits, frame: int) -> Image.Image:
    """Find the image that a viewer shows of a page, and check its size, without decoding it."""
    image = file
    if isinstance(file, IcoImagePlugin.IcoImageFile):
        image = file.ico.getimage(file.size)  # unlike the file, it knows a palette's transparency
    elif isinstance(file, TiffImagePlugin.TiffImageFile):
        file.seek(frame)
        file.info.pop("xmp", None)  # or Pillow would obey an orientation there
    if not _reductions(image, limits):
        raise _too_many_pixels(f"its {image.width} x {image.height} pixels", limits)
    if max(image.size) > LONGEST_SIDE:
        raise InvalidRequest(f"it has a side over the limit of {LONGEST_SIDE} pixels")
    return image


def _reductions(image: Image.Image, limits: Limits) -> tuple[int, ...]:
    """By how much its sides may be divided as it is decoded. Empty if it is too large."""
    pixels, limit = image.width * image.height, limits.max_image_pixels
    if pixels <= limit:
        return (1,)
    # Phones' largest photographs pass the default limit. Someone who has lowered it means it.
    may_reduce = isinstance(image, jpeg.BareJpeg) and limit >= DEFAULT_MAX_PIXELS
    return JPEG_REDUCTIONS if may_reduce and pixels <= limit * min(JPEG_REDUCTIONS) ** 2 else ()


def _too_many_pixels(pixels: str, limits: Limits) -> InvalidRequest:
    return InvalidRequest(
        f"{pixels} are over the limit of {limits.max_image_pixels} (--max-image-pixels)"
    )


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
