"""`mm_processor_kwargs`, `--max-image-tokens`, and photographs too large to decode whole."""

import re
from functools import cache

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.multimodal.test_budgets import load, reset_peak_memory, resident_bytes
from tests.support.checkpoints import FAMILIES
from tests.support.pictures import data_url, photo, saved
from tests.support.reference import reference_for
from tests.support.stack import WORKERS, running_stack
from triptych import TriptychError, message
from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.media.image.decoding import ImageHeader, load_image
from triptych.models.checkpoint import Checkpoint
from triptych.multimodal.resolution import Resolution
from triptych.protocol.processor_options import read_processor_options
from triptych.settings import FrontSettings, Limits

PICTURE = photo(size=(300, 200))
BOUNDS = {"min_pixels": 4000, "max_pixels": 20_000}
OPTIONS = {
    "qwen2_5_vl": [BOUNDS, {"min_pixels": 90_000, "max_pixels": 200_000}],
    "qwen3_vl": [{"size": {"shortest_edge": 4000, "longest_edge": 20_000}}],
    "paddleocr_vl": [BOUNDS],
    "glm_ocr": [{"size": {"shortest_edge": 4000, "longest_edge": 20_000}}],
    "smolvlm": [{"size": {"longest_edge": 50}}, {"do_image_splitting": False}],
    "gemma4": [{"max_soft_tokens": 70}],
    "internvl": [{"max_patches": 2}, {"crop_to_patches": False}],
    "mistral3": [{"size": {"longest_edge": 100}}],
    "lighton_ocr": [{"size": {"longest_edge": 100}}],
    "deepseek_ocr2": [{"min_patches": 1, "max_patches": 2}],
    "gemma4_unified": [{"max_soft_tokens": 70}],
}
family_of = cache(lambda folder: Checkpoint(folder).family)


@pytest.mark.parametrize("family", OPTIONS)
async def test_options_mean_what_they_do_in_transformers(tiny, family):
    messages, reference = [message("user", "What?", [PICTURE])], reference_for(tiny(family))
    async with running_stack(tiny(family), topology="epd") as stack:
        counts = set()
        for options in [
            {},
            *OPTIONS[family],
        ]:  # on one stack, so that a shared cache key would show
            answer = await stack.client.generate(
                messages, mm_processor_kwargs=options, temperature=0, max_tokens=4
            )
            reference.assert_parity(answer, messages, 4, processor_options=options)
            counts.add(answer.usage.prompt_tokens)
    assert len(counts) == 1 + len(OPTIONS[family])


async def test_a_request_overrides_the_servers_default_within_its_bound(stack):
    async def image_tokens(**options):
        part = {"type": "image_url", "image_url": {"url": data_url(PICTURE)}}
        body = {"messages": [{"role": "user", "content": [part]}], "mm_processor_kwargs": options}
        reply = await own.http.post("/v1/chat/completions", json=body | {"max_tokens": 1})
        tokens = (await own.http.post("/tokenize", json=body)).json()["tokens"]
        assert reply.json()["usage"]["prompt_tokens"] == len(tokens)
        return tokens.count(family_of(stack.model).images.token_id)

    workers = {role: getattr(stack, role) for role in WORKERS}
    flags = {"mm_processor_kwargs": '{"max_pixels": 5000}', "max_image_tokens": 24}
    async with running_stack(stack.model, workers, **flags) as own:
        assert await image_tokens() == 2 * 3
        assert await image_tokens(size={"longest_edge": 12_000}) == 3 * 4
        assert 12 < await image_tokens(max_pixels=10**6) <= 24
        small = await own.client.embed(PICTURE)
        assert (await own.client.generate("Hi", images=[small], max_tokens=1)).token_ids
        with pytest.raises(TriptychError, match="--max-image-tokens"):
            await own.client.generate("Hi", images=[await stack.client.embed(PICTURE)])
        with pytest.raises(TriptychError, match="min_pixels asks for more"):
            await own.client.embed(PICTURE, "auto", {"min_pixels": 10**5, "max_pixels": 10**6})


@pytest.mark.parametrize("name", FAMILIES)
def test_max_image_tokens_shrinks_only_the_images_that_pass_it(tiny, name):
    family = family_of(tiny(name))
    for size in [(640, 480), (480, 1300), (30, 30), (900, 900)]:
        usual, least = (
            family.images.expand(*size, low_detail).rows for low_detail in (False, True)
        )
        for most in {least, (least + usual) // 2, usual}:
            bounded = Resolution(family, Limits(), max_image_tokens=most)
            reading = bounded.read(ImageHeader(size, 0), low_detail=False)
            assert most / 4 < reading.placeholders.rows <= most
            is_unchanged = not reading.options.ByteSize() and not reading.low_detail
            assert is_unchanged == (usual <= most)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("qwen2_5_vl", {"max_pixel": 1}, "no option 'max_pixel'"),
        ("qwen2_5_vl", {"max_pixels": -1}, "max_pixels cannot be -1"),
        ("qwen2_5_vl", {"max_pixels": True}, "max_pixels cannot be true"),
        ("qwen2_5_vl", {"max_pixels": 0}, "above 0"),
        ("qwen2_5_vl", {"size": 512}, "size cannot be 512"),
        ("qwen2_5_vl", {"size": []}, "size cannot be []"),
        ("qwen2_5_vl", {"size": {"height": 5}}, "size cannot be"),
        ("qwen2_5_vl", {"max_pixels": 10**9}, "--max-image-pixels"),
        ("qwen2_5_vl", {"min_pixels": 9000, "max_pixels": 8000}, "max_pixels is only 8000"),
        ("smolvlm", {"max_pixels": 8000}, "it takes size.longest_edge, do_image_splitting"),
        ("llava", {"max_pixels": 8000}, "it takes none"),
        ("gemma4", {"max_soft_tokens": 100}, "one of 1120"),
        ("internvl", {"max_patches": 10**6}, "to 128"),
        ("mistral3", {"size": {"longest_edge": 600}}, "at most 560"),
        ("deepseek_ocr2", {"min_patches": 7}, "must ascend"),
    ],
)
def test_a_wrong_option_is_refused_by_name(tiny, name, options, cause):
    with pytest.raises(InvalidRequest, match=re.escape(cause)):
        Resolution(family_of(tiny(name)), Limits()).overridden(read_processor_options(options))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"mm_processor_kwargs": "max_pixels=1"}, "must be JSON"),
        ({"max_image_tokens": 15}, "16 tokens"),
    ],
)
def test_flags_that_would_refuse_every_image_stop_the_start(tiny, flags, cause):
    with pytest.raises(StartupError, match=cause):
        Resolution.from_settings(family_of(tiny("llava")), FrontSettings(**flags))


def as_large_as(size, picture):
    """A JPEG's header, edited to give another size. It can be measured, but not decoded."""
    file = saved(picture, "JPEG")
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + size[1].to_bytes(2) + size[0].to_bytes(2) + file[at + 4 :]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
async def test_a_phones_108_megapixels_are_decoded_at_a_fraction_of_their_size(stack):
    upright, exif = photo(size=(1125, 1500)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = upright.transpose(Image.Transpose.ROTATE_90).resize((12_000, 9000), Image.NEAREST)
    file = saved(stored, "JPEG", exif=exif)
    del stored
    loaded = await load(family_of(stack.model), pb.Image(data=file))
    assert loaded.placeholders == family_of(stack.model).images.expand(
        9000, 12_000, low_detail=False
    )
    picture = load_image(file, Limits(), reduction=9000 // loaded.size[0])
    assert np.abs(np.asarray(picture, float) - np.asarray(upright)).mean() < 2
    await stack.client.generate("Hi", images=[upright], max_tokens=1)  # so that all is warm
    reset_peak_memory()
    before = resident_bytes("VmRSS")
    assert (await stack.client.generate("Hi", images=[file], max_tokens=1)).token_ids
    assert resident_bytes("VmHWM") - before < 12_000 * 9000 * 2  # at full size, 4 bytes a pixel


async def test_the_limits_on_a_huge_jpeg(tiny):
    family = family_of(tiny("qwen2_5_vl"))
    two_hundred_megapixels = pb.Image(data=as_large_as((16_320, 12_240), PICTURE))
    assert (await load(family, two_hundred_megapixels)).size == (2040, 1530)
    with pytest.raises(InvalidRequest, match="--max-image-pixels"):
        await load(family, two_hundred_megapixels, max_image_pixels=60 * 10**6)
    with pytest.raises(InvalidRequest, match="--max-image-pixels"):
        await load(family, pb.Image(data=as_large_as((20_000, 20_000), PICTURE)))
