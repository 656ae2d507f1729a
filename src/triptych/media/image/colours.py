"""Turns a decoded image of any mode and colour profile into 8-bit sRGB on a white ground."""

import io
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import Image, ImageChops, ImageCms

from triptych.media.colour_spaces import ColourSpace, srgb_signal
from triptych.media.image.header_quirks import HeaderQuirks

# Takes a strip of an image, and returns its colours in sRGB, without any transparency.
ColourCorrection = Callable[[Image.Image], Image.Image]

STRIP_PIXELS = 2**18  # converting a strip at a time spares a whole copy for each step
SRGB_GAMMA = 1 / 2.2
PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by a profile's colour space


def to_srgb(image: Image.Image, quirks: HeaderQuirks) -> Image.Image:
    """Return the loaded image itself if it needs no change, or else a converted copy."""
    space = quirks.colour_space
    correction = partial(_convert_space, space) if space else colour_correction(image)
    if quirks.transparency is not None:
        image.info["transparency"] = quirks.transparency
    if image.mode == "RGB" and not image.has_transparency_data and not correction:
        return image
    black_level, white_level = quirks.levels or (0, _white_level(image))
    rgb = Image.new("RGB", image.size)
    for top, strip in strips(image):
        if white_level is not None:
            strip = _to_eight_bits(strip, black_level, white_level)
        rgb.paste(_on_white(strip, correction), (0, top))
    return rgb


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yield the image in horizontal strips, each with the number of its first line."""
    lines = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, lines):
        yield top, image.crop((0, top, image.width, min(top + lines, image.height)))


def colour_correction(image: Image.Image) -> ColourCorrection | None:
    """What the image's header asks to be done to its colours, or None if they are sRGB already."""
    if profile := image.info.get("icc_profile"):
        return _profile_correction(profile, image.mode)
    gamma = image.info.get("gamma")
    # As in browsers, a PNG's sRGB chunk overrides its gamma, and a near match counts as sRGB.
    if gamma and "srgb" not in image.info and abs(gamma / SRGB_GAMMA - 1) > 0.05:
        return partial(_correct_gamma, gamma)
    return None


def _profile_correction(content: bytes, image_mode: str) -> ColourCorrection | None:
    """Browsers ignore a profile that is damaged, or made for another kind of image."""
    mode = "CMYK" if image_mode == "CMYK" else Image.getmodebase(image_mode).replace("P", "RGB")
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        if image_mode == "LAB" or PROFILE_MODES.get(profile.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        return None

    def correct(strip: Image.Image) -> Image.Image:
        return transform.apply(strip.convert(mode))

    return None if _only_rounds(correct, mode) else correct


def _only_rounds(correction: ColourCorrection, mode: str) -> bool:
    """Whether a profile is one of the many copies of sRGB, which are best left unapplied."""
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    sample = Image.fromarray(cube).convert(mode)
    difference = ImageChops.difference(correction(sample), sample.convert("RGB"))
    return int(np.asarray(difference).max()) <= 1


def _correct_gamma(gamma: float, strip: Image.Image) -> Image.Image:
    srgb = srgb_signal(np.linspace(0, 1, 256) ** (1 / gamma))
    table: list[int] = (255 * srgb).round().astype(int).tolist()
    return strip.convert("RGB").point(table * 3)


def _convert_space(space: ColourSpace, strip: Image.Image) -> Image.Image:
    return Image.fromarray(space.to_srgb(np.asarray(strip.convert("RGB"))))


def _on_white(strip: Image.Image, correction: ColourCorrection | None) -> Image.Image:
    if not strip.has_transparency_data:
        return correction(strip) if correction else strip.convert("RGB")
    strip = strip.convert("RGBA")
    if correction:
        strip = Image.merge("RGBA", [*correction(strip).split(), strip.getchannel("A")])
    return Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB")


def _white_level(image: Image.Image) -> float | None:
    """The level of white in a deep grey image, or None for one of eight bits."""
    if image.mode.startswith("I;16"):
        return 65535
    if image.mode not in ("I", "F"):
        return None
    # 32-bit files do not say what white is, so take the smallest usual scale that holds them.
    brightest = max(float(_levels(strip).max()) for _, strip in strips(image))
    return next((scale for scale in (1, 255, 65535) if brightest <= scale), brightest)


def _to_eight_bits(strip: Image.Image, black_level: float, white_level: float) -> Image.Image:
    """Scale deep greys, which Pillow's `convert` would clip to white."""
    levels = _levels(strip)
    if "transparency" in strip.info:
        levels = np.where(levels == strip.info["transparency"], white_level, levels)
    scaled = (levels - black_level) * (255 / (white_level - black_level))
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def _levels(strip: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(strip, dtype=np.float32))
