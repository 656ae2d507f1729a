"""Image files become the picture that a person sees."""

import base64
import textwrap

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.pictures import photo, saved
from triptych import message
from triptych import v1 as pb
from triptych.media import loader
from triptych.media.pictures import FORMATS, load_picture, upright_size
from triptych.media.sources import image_bytes
from triptych.settings import Limits, MediaSettings

LIMITS = Limits()
UPRIGHT = photo(size=(64, 40))
TURN = Image.Transpose
STORED_AS = {
    2: TURN.FLIP_LEFT_RIGHT,
    3: TURN.ROTATE_180,
    4: TURN.FLIP_TOP_BOTTOM,
    5: TURN.TRANSPOSE,
    6: TURN.ROTATE_90,
    7: TURN.TRANSVERSE,
    8: TURN.ROTATE_270,
}


def assert_shows(data, expected, tolerance=0):
    picture = load_picture(data, LIMITS)
    assert (picture.mode, picture.size) == ("RGB", expected.size)
    assert upright_size(data, LIMITS) == expected.size
    difference = np.asarray(picture, float) - np.asarray(expected.convert("RGB"), float)
    assert np.abs(difference).mean() <= tolerance


@pytest.mark.parametrize("kind", FORMATS)
def test_formats(kind):
    assert_shows(saved(UPRIGHT, kind), UPRIGHT, tolerance=12)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_orientations(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(
        UPRIGHT.transpose(STORED_AS[orientation]),
        kind,
        exif=exif.tobytes() if kind == "HEIF" else exif,
    )
    assert_shows(data, UPRIGHT, tolerance=12)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_on_transparent_black_is_black_on_white(mode):
    ink = Image.fromarray(np.eye(8, dtype=np.uint8) * 255)
    picture = Image.merge("LA", [Image.new("L", ink.size), ink]).convert("RGBA").convert(mode)
    assert_shows(saved(picture), ink.point(lambda level: 255 - level))


@pytest.mark.parametrize(
    ("dtype", "scale", "kind"),
    [(np.uint16, 257, "PNG"), (np.int32, 257, "TIFF"), (np.float32, 1 / 255, "TIFF")],
)
def test_deep_greys_are_scaled_not_clipped(dtype, scale, kind):
    grey = UPRIGHT.convert("L")
    assert_shows(saved(Image.fromarray(np.asarray(grey, dtype) * scale), kind), grey)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[(mode, "TIFF") for mode in ("1", "PA", "CMYK", "YCbCr", "LAB", "RGBX")],
        *[(mode, "JPEG") for mode in ("L", "CMYK")],
        ("RGBA", "HEIF"),
        ("RGB", "MPO"),
    ],
)
def test_other_modes(mode, kind):
    stored = UPRIGHT.convert("P").convert(mode) if mode == "PA" else UPRIGHT.convert(mode)
    assert_shows(saved(stored, kind), stored if mode in ("1", "L", "PA") else UPRIGHT, tolerance=12)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "CMYK", "YCbCr", "HSV"])
def test_the_client_sends_pillow_images_whole(mode):
    picture = UPRIGHT.convert(mode)
    assert_shows(message("user", "", [picture]).parts[0].image.data, picture, tolerance=1)


async def test_data_urls_as_people_write_them():
    data = saved(UPRIGHT) + b"\0"
    standard = base64.b64encode(data).decode()
    for url in [
        f"data:image/jpeg;base64,{standard}",
        f"DATA:;charset=utf-8;BASE64,{textwrap.fill(standard)}\n",
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        f"data:image/png;base64,{standard.replace('+', '%2B')}",
    ]:
        assert await image_bytes(pb.Image(url=url), MediaSettings()) == data


async def test_the_gateway_decodes_a_picture_once_for_each_tenant(stack, monkeypatch):
    decoded = []

    def counting(data, limits):
        decoded.append(data)
        return load_picture(data, limits)

    monkeypatch.setattr(loader, "load_picture", counting)
    wide, tall = photo(size=(171, 59)), photo(size=(59, 171))
    for picture, salt, count in [(wide, "a", 1), (wide, "a", 1), (wide, "b", 2), (tall, "b", 3)]:
        await stack.client.generate("What?", images=[picture], cache_salt=salt, max_tokens=1)
        assert len(decoded) == count
