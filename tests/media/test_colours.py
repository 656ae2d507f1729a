"""Colour profiles, with Chromium as the reference, and what they mean for the embedding store."""

import base64
import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import skimage
from PIL import Image, ImageCms, PngImagePlugin

from tests.gateway.page.browser import chromium
from tests.support.clips import every_frame
from tests.support.pictures import photo, saved
from tests.support.readers import read_frames, read_video_header
from tests.support.stack import running_stack
from tests.support.tools import output, tool
from triptych import message
from triptych.media.image import colours
from triptych.media.image.decoding import load_image, reading_revision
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
PLAY = """async url => {
    const video = Object.assign(document.createElement("video"), {muted: true, loop: true});
    video.src = url.replace("data:", "data:video/webm");
    await video.play();
    const size = {width: video.videoWidth, height: video.videoHeight};
    const pen = Object.assign(document.createElement("canvas"), size).getContext("2d");
    pen.drawImage(video, 0, 0);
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


def with_chunks(**contents):
    chunks = PngImagePlugin.PngInfo()
    for name, content in contents.items():
        chunks.add(name.encode(), content)
    return saved(PHOTO, pnginfo=chunks)


def with_nclx(primaries, transfer):
    data = saved(PHOTO, "AVIF", quality=100, subsampling="4:4:4")
    at = data.index(b"colrnclx") + 8
    return data[:at] + struct.pack(">HH", primaries, transfer) + data[at + 4 :]


def png_with_a_clear_colour(bits, colour_type, pixels, clear):
    """Of two pixels, since Pillow writes neither depth."""
    file = io.BytesIO(b"\x89PNG\r\n\x1a\n")
    file.seek(8)
    header = struct.pack(">IIBBBBB", 2, 1, bits, colour_type, 0, 0, 0)
    chunks = {b"IHDR": header, b"tRNS": clear, b"IDAT": zlib.compress(b"\0" + pixels), b"IEND": b""}
    for name, content in chunks.items():
        PngImagePlugin.putchunk(file, name, content)
    return file.getvalue()


GIF = saved(PHOTO, "GIF")
ADOBE_RGB = struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)
FROM_HEADER = {
    "Display P3": with_chunks(cICP=bytes([12, 13, 0, 1])),
    "linear BT.2020": with_chunks(cICP=bytes([9, 8, 0, 1])),
    "cHRM": with_chunks(cHRM=ADOBE_RGB, gAMA=struct.pack(">I", 45455)),
    "an AVIF in Display P3": with_nclx(12, 13),
    "clear 4-bit grey": png_with_a_clear_colour(4, 0, b"\x35", b"\0\3"),
    "clear 16-bit colour": png_with_a_clear_colour(
        16, 2, b"\x12\x34" * 3 + bytes(6), b"\x12\x34" * 3
    ),
    "a GIF's margin": GIF[:6] + struct.pack("<HH", 80, 50) + GIF[10:],
}
HDR = {"PQ": with_chunks(cICP=bytes([9, 16, 0, 1])), "HLG": with_nclx(9, 18)}


@pytest.fixture(scope="module")
async def shown():
    """The pixels that Chromium shows of a file."""

    async def draw(data, script=DRAW):
        drawn = await page.evaluate(script, f"data:;base64,{base64.b64encode(data).decode()}")
        image = Image.open(io.BytesIO(base64.b64decode(drawn.partition(",")[2])))
        return np.asarray(image.convert("RGB"), float)

    async with chromium() as browser:
        page = await browser.new_page()
        yield draw


@pytest.mark.parametrize("name", CORRECTED | UNCORRECTED | FROM_HEADER | HDR)
async def test_colours_are_those_that_chromium_shows(shown, name):
    data = (CORRECTED | UNCORRECTED | FROM_HEADER | HDR)[name]
    # No standard says how to tone-map.
    assert np.abs(await shown(data) - load_image(data, LIMITS)).mean() < (8 if name in HDR else 1)
    assert (reading_revision(data, LIMITS) == 2) == (name in FROM_HEADER | HDR)


def test_a_heic_in_display_p3_is_converted():
    data = saved(
        PHOTO, "HEIF", quality=-1, chroma=444, color_primaries=12, transfer_characteristics=13
    )
    ours, like_png = (
        np.asarray(load_image(each, LIMITS), float) for each in (data, FROM_HEADER["Display P3"])
    )
    assert np.abs(ours - like_png).mean() < 1


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
async def test_hdr_video_is_as_chromium_plays_it(shown, tmp_path, transfer):
    PHOTO.resize((128, 80)).save(tmp_path / "a.png")
    hdr = f"zscale=tin=iec61966-2-1:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:npl=203"
    encoding = ["-vf", f"format=gbrp,{hdr},format=yuv420p10le", "-lossless", "1", "a.webm"]
    output(tool("ffmpeg"), "-loop", "1", "-t", "0.2", "-i", "a.png", *encoding, cwd=tmp_path)
    data = (tmp_path / "a.webm").read_bytes()
    played = await shown(data, PLAY)
    # Chromium dims video more than it does images, so only the hues and the contrast are compared.
    ours, unconverted = (
        np.abs(frame * (played.mean() / frame.mean()) - played).mean()
        for frame in (read_frames(data, [0])[0], every_frame(data)[0])
    )
    assert ours < 6 < unconverted
    assert read_video_header(data).corrections


@pytest.mark.parametrize("name", CORRECTED | UNCORRECTED)
def test_only_a_file_that_is_not_srgb_has_other_pixels_than_in_the_first_release(name):
    data = (CORRECTED | UNCORRECTED)[name]
    uncorrected = Image.open(io.BytesIO(data)).convert("RGBA")
    first = Image.alpha_composite(Image.new("RGBA", uncorrected.size, "white"), uncorrected)
    has_changed = load_image(data, LIMITS).tobytes() != first.convert("RGB").tobytes()
    assert has_changed == reading_revision(data, LIMITS) == (name in CORRECTED)


def test_strips_leave_no_seam(monkeypatch):
    whole = load_image(CORRECTED["transparent"], LIMITS)
    monkeypatch.setattr(colours, "STRIP_PIXELS", 7 * PHOTO.width)
    assert load_image(CORRECTED["transparent"], LIMITS).tobytes() == whole.tobytes()


@pytest.mark.parametrize("mode", ["RGB", "YCbCr"])
def test_the_client_sends_a_pillow_images_profile(mode):
    picture = Image.open(io.BytesIO(CORRECTED["PNG"])).convert(mode)
    sent = message("user", "", [picture]).parts[0].image.data
    expected = np.asarray(PHOTO, float)[..., ::-1]
    assert np.abs(np.asarray(load_image(sent, LIMITS)) - expected).mean() < 2


async def test_what_the_first_release_stored_of_wrong_colours_is_a_miss(tmp_path):
    """It stored both files. Each has a profile, but only one is not sRGB."""
    released = Path(__file__).parents[1] / "stored"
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
