"""Colour profiles, with Chromium as the reference, and what they mean for the embedding store."""

import base64
import io
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import skimage
from PIL import Image, ImageCms, PngImagePlugin

from tests.gateway.page.browser import chromium
from tests.support.pictures import photo, saved
from tests.support.stack import running_stack
from triptych import message
from triptych.media import colours
from triptych.media.pictures import load_picture, was_misread_by_first_release
from triptych.settings import Limits

LIMITS = Limits()
PHOTO = photo(size=(64, 40))
FADING = Image.merge("RGBA", [*PHOTO.split(), Image.linear_gradient("L").resize(PHOTO.size)])
SAMPLES = Path(skimage.data_dir)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_FOR_BLUE = SRGB.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
DRAW = """async url => {
    const image = new Image();
    image.src = url;
    await image.decode();
    const size = {width: image.naturalWidth, height: image.naturalHeight};
    const pen = Object.assign(document.createElement("canvas"), size).getContext("2d");
    pen.fillStyle = "white";
    pen.fillRect(0, 0, size.width, size.height);
    pen.drawImage(image, 0, 0);
    return pen.canvas.toDataURL();
}"""


def with_gamma(gamma):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", round(gamma * 100_000)))
    return saved(PHOTO, pnginfo=chunks)


CORRECTED = {
    **{
        kind: saved(PHOTO, kind, icc_profile=RED_FOR_BLUE)
        for kind in ("PNG", "JPEG", "WEBP", "AVIF")
    },
    "transparent": saved(FADING, icc_profile=RED_FOR_BLUE),
    "palette": saved(PHOTO.quantize(), icc_profile=RED_FOR_BLUE),
    "Adobe RGB": (SAMPLES / "rocket.jpg").read_bytes(),
    "a printer's grey": (SAMPLES / "page.png").read_bytes(),
    "linear": with_gamma(1),
}
UNCORRECTED = {
    "a camera's sRGB": (SAMPLES / "astronaut.png").read_bytes(),
    "sRGB": saved(PHOTO, "JPEG", icc_profile=SRGB),
    "the usual gamma": with_gamma(1 / 2.2),
    "a damaged profile": saved(PHOTO, icc_profile=SRGB[:200]),
    "a colour profile on greys": saved(PHOTO.convert("L"), icc_profile=RED_FOR_BLUE),
    "CMYK": saved(PHOTO.convert("CMYK"), "JPEG"),
}


async def test_colours_are_those_that_chromium_shows():
    async with chromium() as browser:
        page = await browser.new_page()
        for name, data in (CORRECTED | UNCORRECTED).items():
            drawn = await page.evaluate(DRAW, f"data:;base64,{base64.b64encode(data).decode()}")
            shown = Image.open(io.BytesIO(base64.b64decode(drawn.partition(",")[2]))).convert("RGB")
            difference = np.asarray(load_picture(data, LIMITS), float) - np.asarray(shown)
            assert np.abs(difference).mean() < 1, name


@pytest.mark.parametrize("name", CORRECTED | UNCORRECTED)
def test_only_a_file_that_is_not_srgb_has_other_pixels_than_in_the_first_release(name):
    data = (CORRECTED | UNCORRECTED)[name]
    uncorrected = Image.open(io.BytesIO(data)).convert("RGBA")
    first = Image.alpha_composite(Image.new("RGBA", uncorrected.size, "white"), uncorrected)
    has_changed = load_picture(data, LIMITS).tobytes() != first.convert("RGB").tobytes()
    assert has_changed == was_misread_by_first_release(data, LIMITS) == (name in CORRECTED)


def test_strips_leave_no_seam(monkeypatch):
    whole = load_picture(CORRECTED["transparent"], LIMITS)
    monkeypatch.setattr(colours, "STRIP_PIXELS", 7 * PHOTO.width)
    assert load_picture(CORRECTED["transparent"], LIMITS).tobytes() == whole.tobytes()


@pytest.mark.parametrize("mode", ["RGB", "YCbCr"])
def test_the_client_sends_a_pillow_images_profile(mode):
    picture = Image.open(io.BytesIO(CORRECTED["PNG"])).convert(mode)
    sent = message("user", "", [picture]).parts[0].image.data
    expected = np.asarray(PHOTO, float)[..., ::-1]
    assert np.abs(np.asarray(load_picture(sent, LIMITS)) - expected).mean() < 2


async def test_what_the_first_release_stored_of_wrong_colours_is_a_miss(tmp_path):
    """It stored both files. Each has a profile, but only one is not sRGB."""
    released = Path(__file__).parents[1] / "released"
    store = shutil.copytree(released / "profiles" / "store", tmp_path / "store")
    model = str(released / "qwen2_5_vl" / "model")
    async with running_stack(model, embedding_store=store) as stack:
        encoder = stack.encoder.stages[0]

        async def tiles_and_hits(name):
            encoder._pool.allocator.forget_all()
            file = await stack.client.embed(released / "profiles" / name)
            encoder._store._writer.submit(lambda: None).result()
            await stack.assert_nothing_held()
            load = stack.encoder.describe().load
            # Not the file, whose metadata is in any order.
            embeddings = safetensors.numpy.load(file)["embeddings"].tobytes()
            return embeddings, (load.tiles_encoded, load.store_hits)

        assert (await tiles_and_hits("srgb.png"))[1] == (0, 1)
        corrected, counts = await tiles_and_hits("red_for_blue.png")
        assert counts == (1, 1)
        assert await tiles_and_hits("red_for_blue.png") == (corrected, (1, 2))
