"""Image files become the picture that a person sees."""

import io
import re

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, PngImagePlugin

from tests.support.pictures import photo, saved, upright_size
from triptych import message
from triptych.errors import InvalidRequest
from triptych.media.image.decoding import (
    FORMATS,
    load_image,
    reading_revision,
)
from triptych.settings import Limits

LIMITS = Limits()
UPRIGHT = photo(size=(64, 40))
TURN = Image.Transpose
Tag = ExifTags.Base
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
    picture = load_image(data, LIMITS)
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


def test_a_tiffs_preview_is_not_a_page():
    preview = UPRIGHT.reduce(4)
    for frames in ([UPRIGHT, preview], [preview, UPRIGHT]):
        with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
            for frame in frames:
                tiff.write(np.asarray(frame), subfiletype=int(frame is preview))
        assert_shows(file.getvalue(), UPRIGHT)
        assert reading_revision(file.getvalue(), LIMITS) == (frames[0] is preview)


@pytest.mark.parametrize(("orientation", "size"), [(1, (64, 83)), (6, (83, 64))])
def test_a_fax_has_the_shape_of_its_paper(orientation, size):
    fax = UPRIGHT.convert("1")
    data = saved(fax, "TIFF", compression="group4", dpi=(204, 98), tiffinfo={274: orientation})
    paper = fax.convert("L").resize((64, 83))
    assert_shows(data, paper.rotate(-90, expand=True) if orientation == 6 else paper, tolerance=1)
    assert (upright_size(data, LIMITS), reading_revision(data, LIMITS)) == (size, 2)


def test_a_deep_tiff_in_which_zero_is_white():
    grey = UPRIGHT.convert("L")
    levels = 65535 - np.asarray(grey, np.uint16) * 257
    tifffile.imwrite(file := io.BytesIO(), levels, photometric="miniswhite")
    assert_shows(file.getvalue(), grey)


@pytest.mark.parametrize("tags", [[], [(50706, "B", 4, (1, 4, 0, 0))]], ids=["NEF", "DNG"])
def test_a_cameras_raw_file_is_not_taken_for_its_thumbnail(tags):
    with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
        tiff.write(np.asarray(UPRIGHT.reduce(4)), subfiletype=1, subifds=1, extratags=tags)
        tiff.write(np.zeros((40, 64), np.uint16), photometric="cfa")
    with pytest.raises(InvalidRequest, match="a camera's raw file"):
        upright_size(file.getvalue(), LIMITS)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF", "MPO"])
def test_an_animation_or_a_phones_extra_picture_is_not_pages(kind):
    data = saved(UPRIGHT, kind, save_all=True, append_images=[UPRIGHT.rotate(180)])
    assert_shows(data, UPRIGHT, tolerance=12)


def test_the_still_that_an_animated_png_hides_is_not_read():
    frames = {"append_images": [UPRIGHT, UPRIGHT.rotate(90)], "default_image": True}
    data = saved(UPRIGHT.rotate(180), save_all=True, **frames)
    assert_shows(data, UPRIGHT)
    assert reading_revision(data, LIMITS)


@pytest.mark.parametrize("inside", ["png", "bmp"])
def test_an_icon_is_read_at_its_largest(inside):
    icon = UPRIGHT.resize((48, 48))
    assert_shows(saved(icon.convert("RGBA"), "ICO", bitmap_format=inside), icon)


def camera_exif():
    exif = Image.Exif()
    exif.update({Tag.Orientation: 6, Tag.Make: "Camera", Tag.XResolution: 72.0})
    exif[Tag.ResolutionUnit] = 2
    exif.get_ifd(ExifTags.IFD.Exif)[Tag.ExposureTime] = 0.01
    return exif.tobytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_no_damage_to_the_exif_block_keeps_a_picture_from_being_read(kind):
    whole, stored = camera_exif(), UPRIGHT.transpose(STORED_AS[6])
    assert_shows(saved(stored, kind, exif=b"Exif\0\0not a TIFF header"), stored, tolerance=12)
    sizes = set()
    for at in range(6, len(whole)):
        for exif in (whole[:at], *(whole[:at] + bytes([to]) + whole[at + 1 :] for to in (2, 255))):
            data = saved(stored.reduce(8), kind, exif=exif)
            assert load_image(data, LIMITS).size == upright_size(data, LIMITS)
            sizes.add(upright_size(data, LIMITS))
    assert sizes == {(8, 5), (5, 8)}  # an orientation that survives is obeyed


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_the_client_sends_an_opened_photograph_upright(kind):
    opened = Image.open(
        io.BytesIO(saved(UPRIGHT.transpose(STORED_AS[6]), kind, exif=camera_exif()))
    )
    assert_shows(message("user", "", [opened]).parts[0].image.data, UPRIGHT)


def test_the_client_sends_an_opened_image_whose_exif_is_damaged():
    opened = Image.open(io.BytesIO(saved(UPRIGHT, exif=b"Exif\0\0not a TIFF header")))
    assert_shows(message("user", "", [opened]).parts[0].image.data, UPRIGHT)


def test_a_damaged_list_of_a_phones_extra_pictures_is_ignored():
    data = saved(UPRIGHT, "MPO", save_all=True, append_images=[UPRIGHT])
    two_pictures = b"\x01\xb0\x04\0\x01\0\0\0\x02"
    assert two_pictures in data
    assert_shows(data.replace(two_pictures, two_pictures[:-1] + b"\x09"), UPRIGHT, tolerance=12)


def test_an_orientation_that_browsers_ignore_is_ignored():
    in_xmp = saved(UPRIGHT, "JPEG", xmp=b'<rdf:Description tiff:Orientation="6"/>')
    png = saved(UPRIGHT)
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"eXIf", camera_exif()[6:])
    after_the_pixels = png[:-12] + chunk.getvalue() + png[-12:]
    for data in (in_xmp, after_the_pixels):
        assert_shows(data, UPRIGHT, tolerance=12)
        assert reading_revision(data, LIMITS)
    assert not reading_revision(saved(UPRIGHT, exif=camera_exif()), LIMITS)


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str
)
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_picture(options):
    data = saved(UPRIGHT, "JPEG", **options)
    for missing in (1, 2):
        assert_shows(data[:-missing], load_image(data, LIMITS))
    markers = [found.start() for found in re.finditer(b"\xff[\xda\xd0-\xd7]", data)][1:]
    for length in (*markers, *range(data.index(b"\xff\xda") + 20, len(data) - 10, 11)):
        with pytest.raises(InvalidRequest, match="cannot be decoded"):
            load_image(data[:length], LIMITS)


def test_a_pngs_long_editing_history_is_no_reason_to_refuse_it():
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "x" * 3_000_000, zip=True)
    assert_shows(saved(UPRIGHT, pnginfo=text), UPRIGHT)


async def test_a_picture_is_decoded_once_and_only_when_it_must_be_encoded(stack, monkeypatch):
    decoded = []

    def counting(data, *rest):
        decoded.append(data)
        return load_image(data, *rest)

    monkeypatch.setattr("triptych.multimodal.image.load_image", counting)
    wide, tall = photo(size=(171, 59)), photo(size=(59, 171))
    for picture, salt, count in [(wide, "a", 1), (wide, "a", 1), (wide, "b", 2), (tall, "b", 3)]:
        await stack.client.generate("What?", images=[picture], cache_salt=salt, max_tokens=1)
        assert len(decoded) == count
