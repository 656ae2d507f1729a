"""Decodes an image file. The gateway and the encoder must agree, so both decode here."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from triptych.errors import InvalidRequest
from triptych.settings import Limits

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
QUARTER_TURNS = {5, 6, 7, 8}  # the EXIF orientations that swap width and height

Image.MAX_IMAGE_PIXELS = None  # --max-image-pixels takes its place
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def upright_size(data: bytes, limits: Limits) -> tuple[int, int]:
    """Return the width and height of `load_picture`'s result, without keeping any pixels."""
    with _opened(data, limits) as image:
        if image.format == "TIFF":
            image.load()  # Pillow turns a TIFF upright by itself, and then drops the tag
        turned = image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def load_picture(data: bytes, limits: Limits) -> Image.Image:
    """Decode the first frame as a person sees it: upright, 8-bit RGB, and on a white ground."""
    with _opened(data, limits) as image:
        image.load()
        picture = _to_eight_bits(ImageOps.exif_transpose(image))
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")


@contextmanager
def _opened(data: bytes, limits: Limits) -> Iterator[Image.Image]:
    """Open an image within the pixel limit, and turn decoding errors into `InvalidRequest`."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > limits.max_image_pixels:
                raise InvalidRequest(
                    f"its {image.width} x {image.height} pixels are over the limit of "
                    f"{limits.max_image_pixels} (--max-image-pixels)"
                )
            yield image
    except UnidentifiedImageError:
        raise InvalidRequest(
            f"it is not an image in one of {', '.join(FORMATS)}, nor embeddings in safetensors"
        ) from None
    except (InvalidRequest, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise InvalidRequest(f"it cannot be decoded: {error}") from None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greys, which Pillow's `convert` would clip to white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # 32-bit files do not say what white is, so take the smallest usual scale that holds them.
    scales = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    brightest = float(levels.max())
    white = next((scale for scale in scales if brightest <= scale), brightest)
    if "transparency" in image.info:
        levels = np.where(levels == image.info["transparency"], white, levels)
    return Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
